# Finds LibTorch and defines LibTorch::cpu, LibTorch_ROOT_DIR and LibTorch_VERSION. A CUDA build
# of it also gives LibTorch::cuda, for programs that use a GPU, and LibTorch::c10_cuda. A
# wheel also gives LibTorch::python, for extension modules.
#
# LibTorch's own TorchConfig.cmake fails on a CUDA build when the machine has no CUDA toolkit, so
# this looks for the headers and libraries itself: under LibTorch_ROOT or CMAKE_PREFIX_PATH (an
# unpacked LibTorch, the `torch` folder of a wheel, or its share/cmake), or beside Torch_DIR.

set(_libtorch_hints ${LibTorch_HINT})
if(Torch_DIR)
  list(PREPEND _libtorch_hints ${Torch_DIR}/../../..)
endif()
foreach(_libtorch_prefix IN LISTS CMAKE_PREFIX_PATH)
  list(PREPEND _libtorch_hints ${_libtorch_prefix}/../..)
endforeach()
find_path(LibTorch_ROOT_DIR include/torch/csrc/api/include/torch/version.h HINTS ${_libtorch_hints})

if(LibTorch_ROOT_DIR)
  find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS ${LibTorch_ROOT_DIR}/lib NO_DEFAULT_PATH)
  find_library(LibTorch_C10_LIBRARY c10 HINTS ${LibTorch_ROOT_DIR}/lib NO_DEFAULT_PATH)
  find_library(LibTorch_CUDA_LIBRARY torch_cuda HINTS ${LibTorch_ROOT_DIR}/lib NO_DEFAULT_PATH)
  find_library(LibTorch_C10_CUDA_LIBRARY c10_cuda HINTS ${LibTorch_ROOT_DIR}/lib NO_DEFAULT_PATH)
  find_library(LibTorch_PYTHON_LIBRARY torch_python HINTS ${LibTorch_ROOT_DIR}/lib NO_DEFAULT_PATH)
  set(_libtorch_include ${LibTorch_ROOT_DIR}/include)
  set(LibTorch_VERSION "")
  foreach(_libtorch_header torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
    if(NOT LibTorch_VERSION AND EXISTS ${_libtorch_include}/${_libtorch_header})
      file(STRINGS ${_libtorch_include}/${_libtorch_header} _libtorch_parts
           REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) [0-9]+")
      list(TRANSFORM _libtorch_parts REPLACE "[^0-9]" "")
      list(JOIN _libtorch_parts . LibTorch_VERSION)
    endif()
  endforeach()
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_ROOT_DIR LibTorch_CPU_LIBRARY LibTorch_C10_LIBRARY
  VERSION_VAR LibTorch_VERSION)

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  add_library(LibTorch::cpu INTERFACE IMPORTED)
  target_include_directories(LibTorch::cpu INTERFACE
    ${_libtorch_include} ${_libtorch_include}/torch/csrc/api/include)
  target_link_libraries(LibTorch::cpu INTERFACE ${LibTorch_CPU_LIBRARY} ${LibTorch_C10_LIBRARY})
  # Later clangs give templates such as const_data_ptr<T> other symbols than LibTorch exports.
  if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 18)
    target_compile_options(LibTorch::cpu INTERFACE
      $<$<COMPILE_LANGUAGE:CXX>:-fclang-abi-compat=17>)
  endif()
  if(LibTorch_PYTHON_LIBRARY AND EXISTS ${LibTorch_ROOT_DIR}/version.py)
    add_library(LibTorch::python INTERFACE IMPORTED)
    target_link_libraries(LibTorch::python INTERFACE ${LibTorch_PYTHON_LIBRARY} LibTorch::cpu)
  endif()
  if(LibTorch_CUDA_LIBRARY AND LibTorch_C10_CUDA_LIBRARY)
    # LibTorch's headers call the CUDA runtime. This asks which one the loader gives LibTorch.
    execute_process(COMMAND ldd ${LibTorch_C10_CUDA_LIBRARY} OUTPUT_VARIABLE _libtorch_needs)
    string(REGEX MATCH "libcudart[^ ]* => (/[^\n]*) \\(0x" _libtorch_needs "${_libtorch_needs}")
    cmake_path(SET LibTorch_CUDART_LIBRARY NORMALIZE "${CMAKE_MATCH_1}")
  endif()
  if(LibTorch_CUDA_LIBRARY AND LibTorch_CUDART_LIBRARY)
    add_library(LibTorch::c10_cuda INTERFACE IMPORTED)
    target_link_libraries(LibTorch::c10_cuda INTERFACE
      ${LibTorch_C10_CUDA_LIBRARY} ${LibTorch_CUDART_LIBRARY} LibTorch::cpu)
    # It registers its kernels as it loads, so no symbol tells the linker that it is needed.
    add_library(LibTorch::cuda INTERFACE IMPORTED)
    target_link_libraries(LibTorch::cuda INTERFACE
      "-Wl,--push-state,--no-as-needed,${LibTorch_CUDA_LIBRARY},--pop-state" LibTorch::c10_cuda)
    # The loader finds the NCCL that came with it, and the linker may find the system's older one.
    target_link_options(LibTorch::cuda INTERFACE LINKER:--allow-shlib-undefined)
  endif()
endif()
