find_package(CLI11 2 CONFIG REQUIRED)

set(names conv_lstm text_autoencoder variable_length vgg_transfer wide_linear)
list(TRANSFORM names APPEND .cc OUTPUT_VARIABLE sources)
add_library(workloads STATIC)
spillway_together(workloads workloads run.cc ${sources})
target_include_directories(workloads PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(workloads PUBLIC spillway_libtorch PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(workloads PRIVATE -O0)  # all their time goes into LibTorch

# Each is a program of its own. They share `main`, and differ in what `chosen` returns.
spillway_objects(workload_main SOURCES main.cc LINK spillway CLI11::CLI11)
target_compile_options(workload_main PRIVATE -O0)
foreach(name ${names})
  set(programs ${name})
  spillway_program(${name} LINK workload_main workloads)
  # Apart, because loading CUDA's libraries would count in the other's memory.
  if(SPILLWAY_WITH_CUDA AND TARGET LibTorch::cuda)
    list(APPEND programs ${name}_cuda)
    spillway_program(${name}_cuda LINK workload_main workloads LibTorch::cuda)
  endif()
  file(CONFIGURE OUTPUT ${name}_choice.cc CONTENT [[
#include "examples/workloads/example.h"
workloads::Example workloads::chosen() { return @name@(); }
]] @ONLY)
  foreach(program ${programs})
    target_sources(${program} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}_choice.cc)
  endforeach()
endforeach()
