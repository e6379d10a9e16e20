#include "engine/schedule/depth_tuner.h"

#include <algorithm>
#include <utility>

namespace spillway::engine {
namespace {

// A period has at least this many steps and seconds, so that one slow request decides nothing.
constexpr int kPeriodSteps = 4;
constexpr double kPeriodSeconds = 2;
constexpr double kStride = 0.5;
constexpr double kNegligibleShare = 0.02;
constexpr double kWorthwhileGain = 0.8;
constexpr int kRestPeriods = 16;

}  // namespace

void DepthTuner::end_step(double seconds, double waited_seconds) {
  if (++steps_ > 0) {
    const double length = seconds - began_seconds_;
    if (steps_ < kPeriodSteps || length < kPeriodSeconds) return;
    end_period((waited_seconds - waited_before_seconds_) / length);
    steps_ = 0;
  }
  began_seconds_ = seconds;
  waited_before_seconds_ = waited_seconds;
}

void DepthTuner::end_period(double waited_share) {
  const double to_beat = std::exchange(share_to_beat_, 0);
  const bool tried = to_beat > 0;
  if (tried && waited_share > to_beat) {
    factor_ -= kStride;
    rest_ = kRestPeriods;
  } else if (!tried && rest_ > 0) {
    if (--rest_ == 0) factor_ = std::max(1.0, factor_ - kStride);
  } else if (waited_share > kNegligibleShare && factor_ < kMostFactor) {
    factor_ += kStride;
    share_to_beat_ = waited_share * kWorthwhileGain;
  } else if (factor_ > 1) {
    rest_ = kRestPeriods;
  }
}

}  // namespace spillway::engine
