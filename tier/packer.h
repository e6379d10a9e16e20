// Finds room for small tensors in shared chunks. Not thread-safe.
#pragma once

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>

#include <cstdint>
#include <utility>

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
  void insert(uint64_t address, uint64_t bytes);
  uint64_t erase(uint64_t address);

  uint64_t pack_bytes_;
  uint64_t packs_opened_ = 0;
  // Gaps, at the address pack * pack_bytes + offset.
  absl::btree_map<uint64_t, uint64_t> bytes_at_;
  absl::btree_set<std::pair<uint64_t, uint64_t>> by_size_;
};

}  // namespace spillway::tier
