spillway_library(engine
  PUBLIC spillway_core spillway_tier spillway_optim spillway_checkpoint absl::cleanup
         absl::function_ref)
spillway_together(spillway_engine surface access.cc core.cc engine.cc planner.cc store.cc)
spillway_together(spillway_engine updates
  gradients.cc pipeline.cc prefetcher.cc step.cc sweep.cc update.cc use_order.cc)
spillway_together(spillway_engine device device_access.cc downloader.cc replicas.cc uploader.cc)
spillway_together(spillway_engine checkpoints
  checkpoint.cc checkpoint_load.cc checkpoint_parts.cc checkpoint_save.cc restore.cc)
