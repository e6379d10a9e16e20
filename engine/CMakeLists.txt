spillway_library(engine
  PUBLIC spillway_core spillway_tier spillway_optim spillway_checkpoint absl::cleanup
         absl::function_ref
  PRIVATE absl::time nlohmann_json::nlohmann_json)
spillway_together(spillway_engine front
  checkpoint.cc checkpoint_save.cc components.cc engine.cc engine_state.cc engine_step.cc
  held_engines.cc store.cc)
spillway_folders(spillway_engine config config)
spillway_folders(spillway_engine schedule tensors schedule)
spillway_folders(spillway_engine train train)
spillway_folders(spillway_engine access access plan)
spillway_folders(spillway_engine ranks ranks)
spillway_folders(spillway_engine checkpoint checkpoint)
