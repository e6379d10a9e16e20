#pragma once

#include <xxhash.h>

#include <cstdint>
#include <span>

// Where the library was built with run-time dispatch, this redirects XXH3 to its widest kernel.
#ifdef SPILLWAY_XXHASH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

namespace spillway::tier {

inline uint64_t checksum(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace spillway::tier
