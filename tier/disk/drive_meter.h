// Estimates how fast the drives read and write, from the transfers that a run makes anyway.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace spillway::tier {

// Reads and writes take turns on a drive, so their times add up. Zeros mean that nothing is known.
struct DriveRates {
  double seconds_for(double read_bytes, double written_bytes) const {
    return read_bytes / read_bytes_per_second + written_bytes / written_bytes_per_second;
  }
  bool known() const { return read_bytes_per_second > 0 && written_bytes_per_second > 0; }

  double read_bytes_per_second = 0;
  double written_bytes_per_second = 0;
};

// It cuts the time in which the drives are busy into windows, and fits the two rates to the recent
// ones by least squares. Not thread-safe.
class DriveMeter {
 public:
  // Call it in the order in which the transfers end, with how many others are under way. The times
  // are in seconds.
  void note(bool write, uint64_t bytes, double began, double ended, uint64_t others) {
    const double start = std::max(began, std::exchange(last_end_, ended));
    if (others < kBusyTransfers) return;
    window_.seconds += std::max(0.0, ended - start);
    window_.bytes += static_cast<double>(bytes);
    if (write) window_.written_bytes += static_cast<double>(bytes);
    if (++window_.transfers < kWindowTransfers) return;

    const double share = window_.written_bytes / window_.bytes;
    const double cost = window_.seconds / window_.bytes;
    const double weight = std::max(1.0 / ++windows_, 1 / kRememberedWindows);
    const double deviation = share - mean_share_;
    covariance_ = (1 - weight) * (covariance_ + weight * deviation * (cost - mean_cost_));
    variance_ = (1 - weight) * (variance_ + weight * deviation * deviation);
    mean_share_ += weight * deviation;
    mean_cost_ += weight * (cost - mean_cost_);
    window_ = {};
  }

  // Windows that all have the same share of writes cannot tell the two apart, and give equal rates.
  DriveRates rates() const {
    if (mean_cost_ <= 0) return {};
    const double most = mean_cost_ * (kDearestWrite - 1) / (1 + mean_share_ * (kDearestWrite - 1));
    const double extra = std::clamp(covariance_ / (variance_ + kLeastVariance), 0.0, most);
    const double read_cost = mean_cost_ - extra * mean_share_;
    return {1 / read_cost, 1 / (read_cost + extra)};
  }

 private:
  // With fewer, the time of a transfer shows the latency and not the rate.
  static constexpr uint64_t kBusyTransfers = 3;
  static constexpr int kWindowTransfers = 64;
  static constexpr double kRememberedWindows = 2048;
  static constexpr double kLeastVariance = 0.002;
  static constexpr double kDearestWrite = 16;  // in reads

  struct Window {
    int transfers = 0;
    double bytes = 0;
    double written_bytes = 0;
    double seconds = 0;
  } window_;
  double last_end_ = 0;
  // Of each window's share of written bytes, and its seconds for a byte.
  double windows_ = 0;
  double mean_share_ = 0;
  double mean_cost_ = 0;
  double variance_ = 0;
  double covariance_ = 0;
};

}  // namespace spillway::tier
