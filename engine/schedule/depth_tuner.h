// Finds how much further than the standard depth it pays to read ahead. Not thread-safe.
#pragma once

namespace spillway::engine {

// Reading further ahead takes memory from what could have stayed, and does nothing for a drive that
// is busy anyway. So a deeper window is tried while callers wait for reads, and kept only if it
// shortens the waits. It is given up again now and then, in case it is no longer needed.
class DepthTuner {
 public:
  static constexpr double kMostFactor = 2;

  // Both count from the start.
  void end_step(double seconds, double waited_seconds);
  double factor() const { return factor_; }

 private:
  void end_period(double waited_share);

  double factor_ = 1;
  int steps_ = -3;  // of this period. The order of use is not known during the first ones
  double began_seconds_ = 0;
  double waited_before_seconds_ = 0;
  int rest_ = 0;              // periods until the next try
  double share_to_beat_ = 0;  // above zero during a try
};

}  // namespace spillway::engine
