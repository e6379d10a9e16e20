#include "core/checksum.h"

#include <xxhash.h>

#include <new>

// Where the library was built with run-time dispatch, this redirects XXH3 to its widest kernel.
#ifdef SPILLWAY_XXHASH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

namespace spillway {

uint64_t checksum(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

void Checksum::Free::operator()(XXH3_state_s* state) const { XXH3_freeState(state); }

Checksum::Checksum() : state_(XXH3_createState()) {
  if (!state_) throw std::bad_alloc();
  XXH3_64bits_reset(state_.get());
}

void Checksum::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

uint64_t Checksum::finish() {
  const uint64_t sum = XXH3_64bits_digest(state_.get());
  XXH3_64bits_reset(state_.get());
  return sum;
}

}  // namespace spillway
