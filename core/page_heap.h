// A heap for large blocks, on huge pages, that gives idle memory back. Safe from several threads.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <span>
#include <vector>

#include "core/free_ranges.h"
#include "core/mutex.h"

namespace spillway {

// Bookkeeping is kept apart from the blocks, so freed neighbours always merge.
class PageHeap {
 public:
  static constexpr uint64_t kAlignment = 64;

  // `capacity_bytes` is address space only. Once freed memory has grown by `idle_bytes`, its pages
  // go back to the kernel. Null if the address space is refused.
  static std::unique_ptr<PageHeap> create(uint64_t capacity_bytes, uint64_t idle_bytes);
  ~PageHeap();

  // Null if there is no room. `bytes` is above zero.
  void* allocate(uint64_t bytes);
  void free(void* block);
  // The bytes that have been handed out and have yet to become resident.
  uint64_t untouched_bytes();
  // Gives the pages of all freed memory back to the kernel now.
  void trim();
  // Takes no lock.
  bool owns(const void* block) const;

  // Hold it across fork, so that the child does not inherit it locked.
  Mutex& mutex() ABSL_LOCK_RETURNED(mutex_) { return mutex_; }

 private:
  PageHeap(std::span<std::byte> mapping, uint64_t capacity_bytes, uint64_t idle_bytes);
  void release_idle_pages() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t idle() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::span<std::byte> mapping_;
  const std::span<std::byte> memory_;
  const uint64_t idle_limit_bytes_;

  Mutex mutex_;
  FreeRanges free_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, uint64_t> block_bytes_ ABSL_GUARDED_BY(mutex_);
  uint64_t live_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // The huge pages that may be resident.
  std::vector<bool> touched_ ABSL_GUARDED_BY(mutex_);
  uint64_t touched_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  // Those among them that have not been seen resident.
  std::vector<uint64_t> fresh_pages_ ABSL_GUARDED_BY(mutex_);
  // The least that has been idle since the last release. Gaps within a page cannot be released.
  uint64_t least_idle_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace spillway
