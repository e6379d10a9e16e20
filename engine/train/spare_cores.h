// Measures how many cores the rest of the process leaves idle during backward. Not thread-safe.
#pragma once

#include <algorithm>
#include <optional>

namespace spillway::engine {

// Backward lasts from the first gradient to the last. A pause between it and the step does not
// count, because work that began in backward would take time from it all the same.
class SpareCores {
 public:
  explicit SpareCores(int cpus) : cpus_(cpus) {}

  // A gradient has arrived at that time on the wall's clock and on the process's.
  void note(double seconds, double cpu_seconds) {
    last_ = {seconds, cpu_seconds - own_cpu_seconds_};
    if (!first_) first_ = last_;
  }
  // CPU time that went into working ahead.
  void leave_out(double seconds) { own_cpu_seconds_ += seconds; }
  void end() {
    if (first_ && last_.seconds > first_->seconds) {
      // A core that is idle for most of the time counts as a whole one.
      constexpr double kNearlyOne = 0.75;
      const double busy =
          (last_.cpu_seconds - first_->cpu_seconds) / (last_.seconds - first_->seconds);
      count_ = static_cast<int>(std::clamp<double>(cpus_ - busy + 1 - kNearlyOne, 0, cpus_));
    }
    first_.reset();
  }
  // In the last backward pass.
  int count() const { return count_; }

 private:
  struct Moment {
    double seconds = 0;
    double cpu_seconds = 0;
  };

  const int cpus_;
  std::optional<Moment> first_;
  Moment last_;
  double own_cpu_seconds_ = 0;
  int count_ = 0;
};

}  // namespace spillway::engine
