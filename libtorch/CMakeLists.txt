spillway_library(libtorch
  SOURCES adoption.cc building.cc cpu_allocator.cc devices.cc gradients.cc intercept.cc internals.cc
          load_safetensors.cc managed_storage.cc offload.cc op_rules.cc optimizer.cc placement.cc
          trainer.cc
  PUBLIC spillway LibTorch::cpu)
add_library(spillway::libtorch ALIAS spillway_libtorch)

if(SPILLWAY_WITH_CUDA AND TARGET LibTorch::c10_cuda)
  target_sources(spillway_libtorch PRIVATE cuda_accelerator.cc)
  target_link_libraries(spillway_libtorch PRIVATE LibTorch::c10_cuda CUDA::cudart_static)
else()
  target_sources(spillway_libtorch PRIVATE no_accelerator.cc)
endif()
