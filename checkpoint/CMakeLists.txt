spillway_library(checkpoint
  SOURCES convert.cc json_walk.cc safetensors.cc safetensors_header.cc weights_files.cc
  PUBLIC spillway_core
  PRIVATE spillway_io nlohmann_json::nlohmann_json)
