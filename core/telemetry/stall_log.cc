#include "core/telemetry/stall_log.h"

#include <algorithm>

namespace spillway {
namespace {

thread_local bool thread_is_ignored = false;

// The waits of one call are shown end to end, up to now.
void trace_waits(TraceLog& trace, const std::string& name, const Stalls& stall) {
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

}  // namespace

void StallLog::ignore_this_thread() { thread_is_ignored = true; }

void StallLog::add(const std::string& name, Role role, const Stalls& stall) {
  if (stall.seconds() == 0 || thread_is_ignored) return;
  if (trace_ != nullptr) trace_waits(*trace_, name, stall);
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

Stalls StallLog::total() const {
  const MutexLock lock(mutex_);
  return total_;
}

void StallLog::report(Stats& stats) const {
  const MutexLock lock(mutex_);
  stats.stalls = total_;
  stats.stalls_by_role = by_role_;
  for (const auto& [name, stalls] : by_name_) stats.stalls_by_tensor.push_back({name, stalls});
  std::ranges::sort(stats.stalls_by_tensor, std::greater{},
                    [](const TensorStalls& tensor) { return tensor.stalls.seconds(); });
}

}  // namespace spillway
