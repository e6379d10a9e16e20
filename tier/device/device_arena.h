// The device tier's memory: a few large slabs, cut into blocks. Not thread-safe.
#pragma once

#include <absl/container/btree_map.h>

#include <vector>

#include "core/free_ranges.h"
#include "tier/device/device.h"

namespace spillway::tier {

struct DeviceBlock {
  std::byte* data = nullptr;
  uint64_t bytes = 0;
  uint64_t address = 0;
  // Work on these bytes that may not be done. Whoever uses them next waits for it.
  std::vector<EventPtr> pending;
};

// Giving a block back and taking it again never waits: its pending work goes to the next tenant.
class DeviceArena {
 public:
  explicit DeviceArena(Device& device) : device_(device) {}
  // Every block has been given back.
  ~DeviceArena() { shrink_to(0); }
  DeviceArena(const DeviceArena&) = delete;
  DeviceArena& operator=(const DeviceArena&) = delete;

  static uint64_t block_bytes(uint64_t bytes);

  std::optional<DeviceBlock> take(uint64_t bytes);
  void give_back(DeviceBlock block);

  absl::Status add_slab(uint64_t bytes);
  // Frees empty slabs, the newest first, until no more than `bytes` are reserved or none is empty.
  void shrink_to(uint64_t bytes);

  // Slabs are known by their first address.
  uint64_t slab_of(const DeviceBlock& block) const {
    return std::prev(slabs_.upper_bound(block.address))->first;
  }
  // What its blocks take of it.
  uint64_t used_bytes(uint64_t slab) const;

  uint64_t reserved_bytes() const { return reserved_bytes_; }
  uint64_t peak_bytes() const { return peak_bytes_; }
  size_t slabs() const { return slabs_.size(); }

 private:
  struct Unfinished {
    uint64_t end = 0;
    std::vector<EventPtr> events;
  };

  std::vector<EventPtr> take_pending(uint64_t begin, uint64_t end);

  Device& device_;
  // By their first address. Addresses are the arena's own, and leave a gap between slabs.
  absl::btree_map<uint64_t, std::span<std::byte>> slabs_;
  uint64_t next_address_ = 0;
  FreeRanges free_;
  absl::btree_map<uint64_t, Unfinished> unfinished_;  // disjoint, and all in free ranges
  uint64_t reserved_bytes_ = 0;
  uint64_t peak_bytes_ = 0;
};

}  // namespace spillway::tier
