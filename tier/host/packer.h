// Finds room for small tensors in shared chunks. Not thread-safe.
#pragma once

#include "core/free_ranges.h"

namespace spillway::tier {

// Best fit over numbered packs of equal size. Freed room is merged with its neighbours.
class Packer {
 public:
  // A cache line: enough for any SIMD load, and tensors on different threads share none.
  static constexpr uint64_t kAlignment = 64;

  struct Place {
    uint64_t pack = 0;
    uint64_t offset_bytes = 0;
  };

  explicit Packer(uint64_t pack_bytes) : pack_bytes_(pack_bytes) {}

  // `bytes` is from 1 to the size of a pack. Opens a pack if it must, with a number not yet used.
  Place take(uint64_t bytes);
  // True if that emptied the pack, which is then closed.
  bool give_back(Place place, uint64_t bytes);

 private:
  // Packs lie this far apart in `gaps_`, so that a gap never spans two.
  uint64_t stride() const { return 2 * pack_bytes_; }

  uint64_t pack_bytes_;
  uint64_t packs_opened_ = 0;
  FreeRanges gaps_;
};

}  // namespace spillway::tier
