// Measures how many cores the rest of the process leaves idle during backward. Not thread-safe.
#pragma once

#include <algorithm>
#include <optional>

#include "core/stopwatch.h"

namespace spillway::engine {

class SpareCores {
 public:
  explicit SpareCores(int cpus) : cpus_(cpus) {}

  // Only the first call after each `end` counts.
  void begin() {
    if (!since_) since_.emplace(), others_seconds_ = -process_cpu_seconds();
  }
  // CPU time that went into working ahead.
  void leave_out(double seconds) { others_seconds_ -= seconds; }
  void end() {
    if (!since_) return;
    // A core that is idle for most of the time counts as a whole one.
    constexpr double kNearlyOne = 0.75;
    const double busy = (others_seconds_ + process_cpu_seconds()) / since_->seconds();
    count_ = static_cast<int>(std::clamp<double>(cpus_ - busy + 1 - kNearlyOne, 0, cpus_));
    since_.reset();
  }
  // In the last backward pass.
  int count() const { return count_; }

 private:
  const int cpus_;
  std::optional<Stopwatch> since_;
  double others_seconds_ = 0;
  int count_ = 0;
};

}  // namespace spillway::engine
