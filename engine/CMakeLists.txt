spillway_library(engine
  SOURCES access.cc core.cc engine.cc gradients.cc pipeline.cc prefetcher.cc step.cc store.cc
          sweep.cc use_order.cc
  PUBLIC spillway_core spillway_tier spillway_optim absl::function_ref)
