spillway_library(libtorch PUBLIC spillway LibTorch::cpu)
spillway_together(spillway_libtorch surface
  checkpoint.cc dry_run.cc late_masters.cc load_safetensors.cc named_tensors.cc offload.cc
  optimizer.cc placement.cc save_safetensors.cc saved_form.cc)
spillway_together(spillway_libtorch storage
  adoption.cc assignment.cc building.cc casts.cc cpu_allocator.cc deferred_fill.cc devices.cc
  internals.cc managed_storage.cc mirror.cc ordinary.cc runtime.cc)
spillway_together(spillway_libtorch dispatch
  collective_ops.cc gradient_ops.cc intercept.cc op_rules.cc recurrent.cc)
spillway_together(spillway_libtorch autograd
  activations.cc catcher.cc gradients.cc graph_watch.cc journal.cc moments.cc recompute.cc
  saved_tensors.cc trainer.cc)
spillway_together(spillway_libtorch tiling
  reordering.cc tiled_autograd.cc tiled_copies.cc tiled_elementwise.cc tiled_forms.cc
  tiled_operands.cc tiled_products.cc tiled_recurrent.cc tiled_reductions.cc tiled_rows.cc tiles.cc)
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

set(nccl no_nccl.cc)
if(SPILLWAY_WITH_CUDA AND TARGET LibTorch::c10_cuda)
  target_sources(spillway_libtorch PRIVATE cuda_accelerator.cc)
  target_link_libraries(spillway_libtorch PRIVATE LibTorch::c10_cuda $<BUILD_INTERFACE:spillway_cuda_headers>)

  # The names of the allocator's virtual functions, for cuda_forwarding.h.
  set(functions allocate copy_data is_simple_data_ptr raw_deleter)
  foreach(class "core/CachingDeviceAllocator.h;DeviceAllocator" "cuda/CUDACachingAllocator.h;CUDAAllocator")
    list(POP_FRONT class header)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${LibTorch_ROOT_DIR}/include/c10/${header})
    file(READ ${LibTorch_ROOT_DIR}/include/c10/${header} text)
    string(REGEX MATCH " ${class} : public .*" text "${text}")
    string(REGEX MATCHALL "\n  virtual [^;(~]*[(]" declarations "${text}")
    list(TRANSFORM declarations REPLACE ".*[^A-Za-z_]([A-Za-z_]+)[(]$" "\\1")
    list(APPEND functions ${declarations})
  endforeach()
  list(REMOVE_DUPLICATES functions)
  list(REMOVE_ITEM functions recordStream)
  list(JOIN functions ") EACH(" functions)
  file(CONFIGURE OUTPUT generated/cuda_allocator_functions.h
       CONTENT "#define SPILLWAY_ALLOCATOR_FUNCTIONS(EACH) EACH(@functions@)\n")
  target_include_directories(spillway_libtorch PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

  get_target_property(cuda_includes spillway_cuda_headers INTERFACE_INCLUDE_DIRECTORIES)
  find_file(nccl_header nccl.h HINTS ${cuda_includes} ${LibTorch_ROOT_DIR}/include NO_CACHE)
  if(nccl_header)
    set(nccl cuda_nccl.cc)
  endif()
else()
  target_sources(spillway_libtorch PRIVATE no_accelerator.cc)
endif()
spillway_together(spillway_libtorch ranks gloo.cc group_collectives.cc ${nccl})
