// Adds up the time that callers wait, by tensor.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "core/mutex.h"
#include "core/telemetry/trace_log.h"
#include "spillway/stats.h"

namespace spillway {

// Safe from several threads.
class StallLog {
 public:
  // The waits also show in `trace`, unless that is null.
  explicit StallLog(TraceLog* trace) : trace_(trace) {}

  // From now on the waits of this thread are not counted, since they hold up no caller.
  static void ignore_this_thread();

  // Counts the waits of one call as one stall.
  void add(const std::string& name, Role role, const Stalls& stall);
  Stalls total() const;
  void report(Stats& stats) const;

 private:
  TraceLog* const trace_;
  mutable Mutex mutex_;
  Stalls total_ ABSL_GUARDED_BY(mutex_);
  PerRole<Stalls> by_role_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, Stalls> by_name_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway
