spillway_library(engine
  PUBLIC spillway_core spillway_tier spillway_optim spillway_checkpoint absl::cleanup
         absl::function_ref
  PRIVATE nlohmann_json::nlohmann_json)
spillway_together(spillway_engine surface access.cc core.cc engine.cc planner.cc registry.cc
  store.cc tuning.cc)
spillway_together(spillway_engine documents
  config_file.cc forecast.cc setting_table.cc size_text.cc trace_file.cc)
spillway_together(spillway_engine updates
  clipping.cc depth_tuner.cc gradients.cc masters.cc pipeline.cc prefetcher.cc state.cc step.cc sweep.cc
  update.cc use_order.cc)
spillway_together(spillway_engine device device_access.cc downloader.cc replicas.cc replicas_budget.cc
  uploader.cc)
spillway_together(spillway_engine ranks
  courier.cc device_lanes.cc exchange.cc gatherer.cc ranks.cc ranks_access.cc ranks_training.cc round.cc shares.cc)
spillway_together(spillway_engine checkpoints
  checkpoint.cc checkpoint_load.cc checkpoint_masters.cc checkpoint_parts.cc checkpoint_save.cc restore.cc
  state_access.cc)
