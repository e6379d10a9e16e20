# Finds the headers of the CUDA runtime: those that came with LibTorch's wheel, or else those of the
# CUDA Toolkit. It sets SPILLWAY_WITH_CUDA, and makes two targets. spillway_cuda_headers links
# nothing, since Spillway finds the runtime when it first needs it. spillway_cuda_runtime is for
# tests and benchmarks that call it themselves.

find_package(CUDAToolkit 12 QUIET)
if(TARGET LibTorch::cuda)
  file(GLOB cuda_includes LIST_DIRECTORIES true ${LibTorch_ROOT_DIR}/../nvidia/*/include)
endif()
if(cuda_includes)
  set(SPILLWAY_CUDA_RUNTIME ${LibTorch_CUDART_LIBRARY})
  # The wheels leave out a folder that these headers include.
  list(APPEND cuda_includes ${CMAKE_CURRENT_LIST_DIR}/cuda_wheel)
elseif(CUDAToolkit_FOUND)
  set(SPILLWAY_CUDA_RUNTIME ${CUDA_cudart_LIBRARY})
  set(cuda_includes ${CUDAToolkit_INCLUDE_DIRS})
else()
  message(STATUS "Building without the CUDA device, which needs a CUDA build of torch from PyPI, "
                 "or the CUDA Toolkit 12 or later")
  return()
endif()

message(STATUS "Building the CUDA device on ${SPILLWAY_CUDA_RUNTIME}")
set(SPILLWAY_WITH_CUDA ON)
add_library(spillway_cuda_headers INTERFACE IMPORTED)
target_include_directories(spillway_cuda_headers INTERFACE ${cuda_includes})
add_library(spillway_cuda_runtime INTERFACE IMPORTED)
target_link_libraries(spillway_cuda_runtime INTERFACE spillway_cuda_headers ${SPILLWAY_CUDA_RUNTIME})
