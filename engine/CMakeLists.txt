spillway_library(engine
  SOURCES access.cc core.cc device_access.cc downloader.cc engine.cc gradients.cc pipeline.cc
          planner.cc prefetcher.cc replicas.cc step.cc store.cc sweep.cc uploader.cc update.cc use_order.cc
  PUBLIC spillway_core spillway_tier spillway_optim absl::cleanup absl::function_ref)
