// The gaps of an address space, for allocators. Not thread-safe.
#pragma once

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>

#include <cstdint>
#include <optional>
#include <utility>

namespace spillway {

class FreeRanges {
 public:
  struct Gap {
    uint64_t address = 0;
    uint64_t bytes = 0;
  };

  // Returns the gap that it became part of: neighbours are merged.
  Gap add(Gap freed);
  // The start of the smallest gap that is large enough, and of several the lowest.
  std::optional<uint64_t> take(uint64_t bytes);
  // Removes the whole gap that starts there, and returns its size.
  uint64_t remove(uint64_t address);

  // Sizes by address.
  const absl::btree_map<uint64_t, uint64_t>& gaps() const { return bytes_at_; }

 private:
  void insert(Gap gap);

  absl::btree_map<uint64_t, uint64_t> bytes_at_;
  absl::btree_set<std::pair<uint64_t, uint64_t>> by_size_;
};

}  // namespace spillway
