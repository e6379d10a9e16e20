set(folder ${PROJECT_BINARY_DIR}/stand_in)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${folder})

# It takes the driver's name too, since LibTorch opens that library by name.
add_library(cuda_stand_in SHARED)
spillway_together(cuda_stand_in stand_in driver.cc memory.cc stand_in.cc streams.cc)
target_link_libraries(cuda_stand_in PUBLIC spillway_simulated_gpu spillway_cuda_headers)
target_compile_options(cuda_stand_in PRIVATE -O1)
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

if(TARGET LibTorch::cuda AND EXISTS ${LibTorch_ROOT_DIR}/../nvidia/cudnn)
  add_library(torch_stand_in SHARED)
  spillway_together(torch_stand_in torch_stand_in cudnn.cc kernels.cc)
  target_link_libraries(torch_stand_in PRIVATE cuda_stand_in LibTorch::cuda)
  target_compile_options(torch_stand_in PRIVATE -O0)
  add_library(nvml_stand_in SHARED nvml.cc)
  target_link_libraries(nvml_stand_in PRIVATE cuda_stand_in)
  set_target_properties(nvml_stand_in PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1)
  add_dependencies(torch_stand_in nvml_stand_in)
  # With these in LD_PRELOAD, any program of this LibTorch has GPUs.
  set(stand_in_libraries
      ${folder}/libcuda.so.1:${folder}/libnvidia-ml.so.1:${folder}/libtorch_stand_in.so PARENT_SCOPE)
endif()
