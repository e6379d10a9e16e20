# Shared, so that the benchmark's Python peers load the very same code. It lands beside the programs.
add_library(wide_matmul SHARED wide_matmul.cc)
target_include_directories(wide_matmul PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(wide_matmul PUBLIC LibTorch::cpu)
set_target_properties(wide_matmul PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
