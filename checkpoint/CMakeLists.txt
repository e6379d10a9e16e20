spillway_library(checkpoint
  SOURCES convert.cc
  PUBLIC spillway_core spillway_io absl::function_ref
  PRIVATE nlohmann_json::nlohmann_json)
spillway_together(spillway_checkpoint reading
  json_walk.cc safetensors.cc safetensors_header.cc weights_files.cc)
spillway_together(spillway_checkpoint writing
  durable.cc export.cc file_agreement.cc folder.cc joined_file.cc manifest.cc tensor_file.cc)
