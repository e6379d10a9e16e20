spillway_library(tier
  PUBLIC spillway_core spillway_io absl::btree absl::flat_hash_map absl::flat_hash_set
         absl::inlined_vector absl::node_hash_map)
spillway_together(spillway_tier cache
  chunk_cache.cc chunk_cache_size.cc device_arena.cc device_budget.cc frame_table.cc mover.cc
  residency.cc windows.cc)
spillway_together(spillway_tier store
  arena.cc host_limit.cc packer.cc pinned_ranges.cc refusal.cc sealer.cc tensor_store.cc)

# Tests that define `open_device` themselves never pull these files out of the archive.
if(SPILLWAY_WITH_CUDA)
  target_sources(spillway_tier PRIVATE cuda_device.cc cuda_library.cc)
  target_link_libraries(spillway_tier PRIVATE $<BUILD_INTERFACE:spillway_cuda_headers> ${CMAKE_DL_LIBS})
  set_source_files_properties(cuda_library.cc PROPERTIES
    COMPILE_DEFINITIONS SPILLWAY_CUDA_RUNTIME="${SPILLWAY_CUDA_RUNTIME}")
else()
  target_sources(spillway_tier PRIVATE no_device.cc)
endif()
