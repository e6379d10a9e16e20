if(LibTorch_FOUND)
  add_subdirectory(common)
endif()
if(TARGET spillway_libtorch)
  add_subdirectory(gpt2)
  add_subdirectory(workloads)
endif()

spillway_program(engine_mlp SOURCES engine_mlp.cc LINK spillway::spillway)
spillway_program(sweep_threshold SOURCES sweep_threshold.cc LINK spillway::spillway)

if(SPILLWAY_WITH_CUDA AND CUDAToolkit_NVCC_EXECUTABLE AND NOT SPILLWAY_SANITIZE)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "")
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # the first to know this flag
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  spillway_program(engine_cuda SOURCES engine_cuda.cu LINK spillway::spillway)
  # The project's options are for the host's compiler.
  set_target_properties(engine_cuda PROPERTIES CUDA_STANDARD 20 COMPILE_OPTIONS "")
endif()
