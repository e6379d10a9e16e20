// Tells the rate at which a drive writes into its fast cache from the rate that it sustains.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace spillway::cli {

struct WriteSpeeds {
  double burst_per_second = 0;
  double sustained_per_second = 0;
  uint64_t cache_bytes = 0;  // written before it slowed down, or zero if it never did
  uint64_t written_bytes = 0;
};

// The rates of one long write, window by window.
class WriteCurve {
 public:
  void add(uint64_t bytes, double seconds) {
    rates_.push_back(static_cast<double>(bytes) / seconds);
    ends_.push_back(bytes + (ends_.empty() ? 0 : ends_.back()));
  }

  // Whether it has slowed down, and has stayed slow for so long that this is no passing stall.
  bool has_levelled() const {
    return rates_.size() >= kFirstWindows + kLastWindows &&
           std::ranges::all_of(last(), [this](double rate) { return is_slow(rate); });
  }

  WriteSpeeds speeds() const {
    if (rates_.empty()) return {};
    WriteSpeeds found{burst(), median(last()), 0, ends_.back()};
    if (rates_.size() <= kFirstWindows || !is_slow(found.sustained_per_second)) return found;
    // A burst that was not slow comes first, so there is such a window.
    size_t slow = rates_.size() - last().size() / 2;
    while (is_slow(rates_[slow - 1])) --slow;
    found.cache_bytes = ends_[slow - 1];
    return found;
  }

 private:
  static constexpr size_t kFirstWindows = 5;
  static constexpr size_t kLastWindows = 16;
  static constexpr double kSlowShare = 0.7;

  static double median(std::span<const double> rates) {
    std::vector<double> sorted(rates.begin(), rates.end());
    std::ranges::sort(sorted);
    return sorted[sorted.size() / 2];
  }
  double burst() const {
    return median(std::span(rates_).first(std::min(kFirstWindows, rates_.size())));
  }
  std::span<const double> last() const {
    return std::span(rates_).last(std::min(kLastWindows, rates_.size()));
  }
  bool is_slow(double rate) const { return rate < kSlowShare * burst(); }

  std::vector<double> rates_;
  std::vector<uint64_t> ends_;
};

}  // namespace spillway::cli
