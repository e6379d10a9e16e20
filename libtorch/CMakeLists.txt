spillway_library(libtorch
  SOURCES adoption.cc building.cc cpu_allocator.cc gradients.cc intercept.cc internals.cc
          load_safetensors.cc managed_storage.cc offload.cc op_rules.cc optimizer.cc trainer.cc
  PUBLIC spillway LibTorch::cpu)
add_library(spillway::libtorch ALIAS spillway_libtorch)
