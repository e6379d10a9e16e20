spillway_library(core
  PUBLIC absl::btree absl::flat_hash_map absl::status absl::statusor absl::strings absl::str_format
         Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::spillway_xxhash)
spillway_folders(spillway_core core .)
spillway_folders(spillway_core documents config telemetry)

include(CheckCXXSymbolExists)
block()
  set(CMAKE_REQUIRED_LIBRARIES PkgConfig::spillway_xxhash)
  check_cxx_symbol_exists(XXH3_64bits_dispatch xxh_x86dispatch.h SPILLWAY_XXHASH_DISPATCH)
endblock()
if(SPILLWAY_XXHASH_DISPATCH)
  target_compile_definitions(spillway_core PRIVATE SPILLWAY_XXHASH_DISPATCH)
endif()
