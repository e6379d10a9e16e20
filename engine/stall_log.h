// Adds up the time that callers wait, by tensor. Safe from several threads.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "core/mutex.h"
#include "core/trace_log.h"
#include "spillway/stats.h"

namespace spillway::engine {

// While one exists, this thread works in the background and its waits hold up no caller.
class Unattended {
 public:
  Unattended() { active() = true; }
  ~Unattended() { active() = false; }
  Unattended(const Unattended&) = delete;
  Unattended& operator=(const Unattended&) = delete;

  static bool& active() {
    static thread_local bool unattended = false;
    return unattended;
  }
};

// The waits of one call are shown end to end, up to now.
inline void trace_waits(TraceLog& trace, const std::string& name, const Stalls& stall) {
  TraceLog::Clock::time_point end = TraceLog::Clock::now();
  for (const auto& [activity, seconds] : {std::pair("wait for disk", stall.disk_seconds),
                                          std::pair("wait for host", stall.host_seconds),
                                          std::pair("wait for device", stall.device_seconds),
                                          std::pair("wait for rank", stall.rank_seconds),
                                          std::pair("wait for update", stall.update_seconds)}) {
    if (seconds == 0) continue;
    const auto begin = end - std::chrono::nanoseconds(static_cast<int64_t>(seconds * 1e9));
    trace.span(activity, name, begin, std::exchange(end, begin));
  }
}

class StallLog {
 public:
  // Counts one stall.
  void add(const std::string& name, Role role, const Stalls& stall) {
    const MutexLock lock(mutex_);
    for (Stalls* sum : {&total_, &by_role_[role], &by_name_[name]}) {
      ++sum->count;
      sum->disk_seconds += stall.disk_seconds;
      sum->host_seconds += stall.host_seconds;
      sum->update_seconds += stall.update_seconds;
      sum->device_seconds += stall.device_seconds;
      sum->rank_seconds += stall.rank_seconds;
    }
  }

  Stalls total() const {
    const MutexLock lock(mutex_);
    return total_;
  }

  void report(Stats& stats) const {
    const MutexLock lock(mutex_);
    stats.stalls = total_;
    stats.stalls_by_role = by_role_;
    for (const auto& [name, stalls] : by_name_) stats.stalls_by_tensor.push_back({name, stalls});
    std::ranges::sort(stats.stalls_by_tensor, std::greater{},
                      [](const TensorStalls& tensor) { return tensor.stalls.seconds(); });
  }

 private:
  mutable Mutex mutex_;
  Stalls total_ ABSL_GUARDED_BY(mutex_);
  PerRole<Stalls> by_role_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, Stalls> by_name_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway::engine
