spillway_library(libtorch PUBLIC spillway LibTorch::cpu)
spillway_together(spillway_libtorch surface
  checkpoint.cc dry_run.cc load_safetensors.cc named_tensors.cc offload.cc optimizer.cc
  placement.cc save_safetensors.cc saved_form.cc state_tensors.cc)
spillway_together(spillway_libtorch storage
  adoption.cc building.cc cpu_allocator.cc devices.cc internals.cc managed_storage.cc ordinary.cc
  runtime.cc)
spillway_together(spillway_libtorch dispatch intercept.cc op_rules.cc)
spillway_together(spillway_libtorch autograd
  activations.cc gradients.cc graph_watch.cc journal.cc recompute.cc saved_tensors.cc trainer.cc)
spillway_together(spillway_libtorch tiling
  tiled_autograd.cc tiled_copies.cc tiled_elementwise.cc tiled_operands.cc tiled_products.cc
  tiled_recurrent.cc tiled_reductions.cc tiles.cc)
spillway_together(spillway_libtorch ranks gloo.cc group_collectives.cc)
target_compile_definitions(spillway_libtorch PRIVATE USE_C10D_GLOO)
if(NOT EXISTS ${LibTorch_ROOT_DIR}/include/gloo/context.h)
  foreach(header algorithm.h common/error.h context.h rendezvous/store.h transport/device.h)
    file(CONFIGURE OUTPUT stand_ins/gloo/${header} CONTENT "#include \"libtorch/gloo_names.h\"\n")
  endforeach()
  target_include_directories(spillway_libtorch SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/stand_ins)
endif()
# Its time goes into LibTorch's kernels and the engine, and optimising further only slows the build.
target_compile_options(spillway_libtorch PRIVATE $<$<CONFIG:Release>:-O1>)
add_library(spillway::libtorch ALIAS spillway_libtorch)

if(SPILLWAY_WITH_CUDA AND TARGET LibTorch::c10_cuda)
  target_sources(spillway_libtorch PRIVATE cuda_accelerator.cc)
  target_link_libraries(spillway_libtorch PRIVATE LibTorch::c10_cuda $<BUILD_INTERFACE:spillway_cuda_headers>)
else()
  target_sources(spillway_libtorch PRIVATE no_accelerator.cc)
endif()
