// A heap for large blocks, on huge pages, that gives idle memory back. Safe from several threads.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/functional/function_ref.h>

#include <atomic>
#include <memory>
#include <optional>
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
  // The bytes that have been handed out and have yet to become resident. Nothing if there were none
  // at the last call, and no idle or absent page has been put to use since.
  std::optional<uint64_t> untouched_bytes();
  // Says that the allocations since the last call will recur. From then on a freed page stays until
  // a whole cycle has not used it. The kernel may take it meanwhile, unless it lies within the
  // first `firm_bytes` of the heap. A heap too small to give pages back does not call that.
  void end_cycle(absl::FunctionRef<uint64_t()> firm_bytes);
  // The freed pages that stay for that reason, and a cap on them that applies at once.
  uint64_t kept_bytes();
  void keep_at_most(uint64_t bytes);
  // Gives the pages of all freed memory back to the kernel now, and expects no more cycles.
  void trim();
  // Takes no lock.
  bool owns(const void* block) const;

  // Hold it across fork, so that the child does not inherit it locked.
  Mutex& mutex() ABSL_LOCK_RETURNED(mutex_) { return mutex_; }

 private:
  // Of a huge page. A stale one was already kept when the last cycle ended.
  enum class Page : uint8_t { kAbsent, kTouched, kKept, kStale };

  PageHeap(std::span<std::byte> mapping, uint64_t capacity_bytes, uint64_t idle_bytes);
  // These three take the pages from `first` to before `end`.
  void keep(uint64_t first, uint64_t end) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void drop(uint64_t first, uint64_t end) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void advise(uint64_t first, uint64_t end, int advice) const;
  void release_idle_pages() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void age_kept_pages() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t idle() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::span<std::byte> mapping_;
  const std::span<std::byte> memory_;
  const uint64_t idle_limit_bytes_;

  Mutex mutex_;
  FreeRanges free_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, uint64_t> block_bytes_ ABSL_GUARDED_BY(mutex_);
  uint64_t live_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Page> pages_ ABSL_GUARDED_BY(mutex_);  // up to the last that was ever used
  bool cycling_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t touched_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t kept_pages_ ABSL_GUARDED_BY(mutex_) = 0;  // stale ones too
  uint64_t firm_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t most_kept_pages_ ABSL_GUARDED_BY(mutex_) = UINT64_MAX;
  // The touched pages that have not been seen resident.
  std::vector<uint64_t> fresh_pages_ ABSL_GUARDED_BY(mutex_);
  // The least that has been idle since the last release. Gaps within a page cannot be released.
  uint64_t least_idle_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

// The heap that the framework's tensors come from, or null. A limit on the process caps what it
// keeps. It is set once and never destroyed, since tensors in static variables may outlive
// anything.
inline std::atomic<PageHeap*> process_heap = nullptr;

}  // namespace spillway
