// The parts of the arena that are pinned for the device. Safe from several threads.
#pragma once

#include <absl/container/btree_map.h>
#include <absl/functional/function_ref.h>

#include <atomic>

#include "core/mutex.h"
#include "tier/host/page_locker.h"

namespace spillway::tier {

// Pinning makes pages resident and takes time, so memory is pinned a block at a time when a copy
// first needs it. A copy has to lie within what one call has pinned. A chunk always does, and a
// lease that crosses the edge of a block has the blocks beneath it joined.
class PinnedRanges {
 public:
  PinnedRanges() = default;
  ~PinnedRanges() { reset(nullptr, {}, 0); }
  PinnedRanges(const PinnedRanges&) = delete;
  PinnedRanges& operator=(const PinnedRanges&) = delete;

  // Unpins everything, and serves `memory` from now on. That is a whole number of chunks, and the
  // device outlives this object.
  void reset(PageLocker* device, std::span<std::byte> memory, uint64_t chunk_bytes);
  bool has_device() const { return has_device_; }
  // Pins the part, and calls `then` before anything can be unpinned again. If the system pins no
  // more, one notice says so, and copies of the part still work.
  void cover(std::span<const std::byte> part, absl::FunctionRef<void()> then = [] {});
  uint64_t bytes() const { return bytes_; }

 private:
  void pin(uint64_t begin, uint64_t end) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the smallest range that holds the given one and those that were unpinned.
  std::pair<uint64_t, uint64_t> unpin_overlapping(uint64_t begin, uint64_t end)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::atomic<bool> has_device_ = false;
  std::atomic<uint64_t> bytes_ = 0;
  Mutex mutex_{LockLevel::kPinnedRanges};
  PageLocker* device_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::span<std::byte> memory_ ABSL_GUARDED_BY(mutex_);
  uint64_t block_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::btree_map<uint64_t, uint64_t> begin_by_end_
      ABSL_GUARDED_BY(mutex_);  // offsets in `memory_`
  bool refused_ ABSL_GUARDED_BY(mutex_) = false;
};

// Says that the device would not pin host memory, and why.
void notice_unpinned(const absl::Status& cause);

}  // namespace spillway::tier
