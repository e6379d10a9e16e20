spillway_library(tier
  PUBLIC spillway_core spillway_io absl::btree absl::flat_hash_map absl::flat_hash_set
         absl::inlined_vector absl::node_hash_map)
spillway_folders(spillway_tier host disk host)
spillway_folders(spillway_tier device device)

# Tests that define `open_device` themselves never pull these files out of the archive.
if(SPILLWAY_WITH_CUDA)
  target_sources(spillway_tier PRIVATE device/cuda_device.cc device/cuda_library.cc)
  target_link_libraries(spillway_tier PRIVATE $<BUILD_INTERFACE:spillway_cuda_headers> ${CMAKE_DL_LIBS})
  set_source_files_properties(device/cuda_library.cc PROPERTIES
    COMPILE_DEFINITIONS SPILLWAY_CUDA_RUNTIME="${SPILLWAY_CUDA_RUNTIME}")
else()
  target_sources(spillway_tier PRIVATE device/no_device.cc)
endif()
