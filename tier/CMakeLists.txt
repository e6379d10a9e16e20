spillway_library(tier
  SOURCES arena.cc chunk_cache.cc frame_table.cc mover.cc no_device.cc packer.cc refusal.cc
          residency.cc tensor_store.cc windows.cc
  PUBLIC spillway_core spillway_io absl::btree absl::flat_hash_map absl::flat_hash_set
         absl::inlined_vector absl::node_hash_map
  PRIVATE PkgConfig::spillway_xxhash)

include(CheckCXXSymbolExists)
block()
  set(CMAKE_REQUIRED_LIBRARIES PkgConfig::spillway_xxhash)
  check_cxx_symbol_exists(XXH3_64bits_dispatch xxh_x86dispatch.h SPILLWAY_XXHASH_DISPATCH)
endblock()
if(SPILLWAY_XXHASH_DISPATCH)
  target_compile_definitions(spillway_tier PRIVATE SPILLWAY_XXHASH_DISPATCH)
endif()
