// Keeps the cache within the host budget, and the whole process under a limit by fitting an elastic
// cache into what the rest leaves.
#pragma once

#include <atomic>
#include <deque>

#include "tier/host/chunk_cache.h"

namespace spillway::tier {

// Room is kept for the rest's peak over the last steps, so a steady run resizes nothing.
// The idle pages of the process's heap may stay in what neither that peak nor the cache takes.
// Safe from several threads. The functions that resize may wait for transfers.
class HostLimit {
 public:
  HostLimit(const Settings& settings, ChunkCache& cache) : settings_(settings), cache_(cache) {}
  ~HostLimit();

  // The most that the cache may be. Under a limit it may be less.
  uint64_t budget_bytes() const { return budget_bytes_; }
  bool has_budget() const { return has_budget_; }
  // Whether that budget would hold the leases of the last steps.
  absl::Status check_budget(uint64_t bytes);
  // Whether the limit has room for that much of a cache that cannot give way.
  absl::Status check_pinned(uint64_t bytes) const;
  // An elastic cache is resized, and any other is the caller's to confine first.
  absl::Status set_budget(uint64_t bytes);

  // The smallest limit that holds that much.
  static uint64_t limit_for(uint64_t bytes);

  // Before the rest of the process makes that much more resident.
  absl::Status make_way(uint64_t coming_bytes);
  // The same for what has grown unannounced, unless that was looked at a moment ago.
  void watch();
  void end_step();
  // Grows the cache to that many frames, if the rest leaves room for them now.
  bool make_room_for(uint64_t frames);
  // Shrinks it to a size that it can keep for good.
  absl::Status settle();

  // The message goes on from the tensors' names: "needs 512 MiB at once and ...".
  absl::Status refusal(uint64_t wanted_bytes, uint64_t frames) const;
  // The most that the rest has had or announced since the last call.
  uint64_t take_peak();

 private:
  // The default limit is only a courtesy to the machine, and is no reason to refuse anything.
  bool strict() const { return settings_.config.host_limit.has_value(); }
  // Whether the limit allows the whole process that much, where the cache cannot give way.
  absl::Status check_process(uint64_t bytes) const;
  // Without idle pages.
  uint64_t outside_bytes(const ChunkCache::Size& size) const;
  uint64_t bytes_beside(uint64_t outside_bytes) const;
  uint64_t frames_beside(uint64_t outside_bytes) const;
  uint64_t budget_frames() const { return budget_bytes_ / settings_.chunk_bytes; }
  void note_held() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Settings& settings_;
  ChunkCache& cache_;
  std::atomic<uint64_t> budget_bytes_ = settings_.host_budget_bytes;
  std::atomic<bool> has_budget_ = settings_.config.host_budget.has_value();
  std::atomic<std::chrono::steady_clock::time_point> next_watch_;

  Mutex mutex_{LockLevel::kHostLimit};
  // The rest's peak in each of the last steps, and in the present one at the back.
  std::deque<uint64_t> peaks_ ABSL_GUARDED_BY(mutex_) = {0};
  // The same for the chunks that leases have held.
  std::deque<uint64_t> held_ ABSL_GUARDED_BY(mutex_) = {0};
  uint64_t steps_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t untaken_peak_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t largest_need_frames_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace spillway::tier
