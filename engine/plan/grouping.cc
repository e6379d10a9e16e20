#include "engine/plan/grouping.h"

#include <algorithm>
#include <cmath>

#include "core/sizes.h"

namespace spillway::engine {
namespace {

// Each member of a group has a thread.
constexpr uint64_t kLargestGroup = 64;
// A larger group may cost this much more, since it also hides more of the update.
constexpr double kTolerance = 1.04;
// Where no time is known, only the ratios of these count. They are a consumer's drive whose cache
// is full, and a PCIe 3.0 link, which also stands for the network between ranks.
constexpr tier::DriveRates kUsualDrive{3.5e9, 1e9};
constexpr double kLinkBytesPerSecond = 12e9;
// What a byte of state that does not stay in memory costs in a step, with a log of usual length.
constexpr DiskTraffic kSpilledState{1.5, 0.45};

double beyond(double bytes, double room) { return std::max(0.0, bytes - room); }

// The weights that each pass takes from the host.
double streamed_bytes(const StepLoad& load) {
  return load.ranks > 1 ? load.weight_bytes : beyond(load.weight_bytes, load.device_bytes);
}

// What each pass needs of this rank's host memory.
double hot_bytes(const StepLoad& load) {
  return (streamed_bytes(load) + load.gradient_bytes) / load.ranks;
}

double spilled_activations(const StepLoad& load, double stored_bytes) {
  return std::min(stored_bytes, beyond(hot_bytes(load) + stored_bytes, load.host_bytes));
}

// What the update finds on the drive. It needs the trained weights, even if the device keeps them.
double spilled_state(const StepLoad& load, double stored_bytes) {
  const double weights = std::max(streamed_bytes(load), load.gradient_bytes);
  return beyond(load.state_bytes + (weights + load.gradient_bytes) / load.ranks + stored_bytes -
                    spilled_activations(load, stored_bytes),
                load.host_bytes);
}

// Only the first group runs beside the update, and the drive is idle for about half of its passes.
double seconds_of(const StepLoad& load, const Grouping& grouping, double pass_seconds,
                  const tier::DriveRates& drive) {
  const auto size = static_cast<double>(grouping.size);
  const double fetches = 1 + (size - 1) * grouping.repeated_share;
  const double excess = beyond(hot_bytes(load), load.host_bytes);
  // A weight that does not stay is read for each of two passes, and a gradient written and read.
  const double written =
      excess > 0 ? excess * load.gradient_bytes / load.ranks / hot_bytes(load) : 0;
  const double fetch = drive.seconds_for(2 * excess - written, written);
  const double spilled = spilled_activations(load, grouping.stored_bytes);
  const double disk = fetches * fetch + drive.seconds_for(spilled, spilled);
  const double update = spilled_state(load, grouping.stored_bytes) *
                        drive.seconds_for(kSpilledState.read_bytes, kSpilledState.written_bytes);

  const double weights = 2 * fetches * streamed_bytes(load);
  const double link_bytes = load.ranks > 1   ? weights + size * load.gradient_bytes
                            : load.on_device ? std::max(weights, fetches * load.gradient_bytes)
                                             : 0;
  const double link =
      (link_bytes + (load.on_device ? grouping.stored_bytes : 0)) / kLinkBytesPerSecond;
  const double passes = size * pass_seconds;
  return std::max({passes, link, update + disk - fetch + passes / 2}) +
         (static_cast<double>(load.micro_batches) / size - 1) * std::max({passes, link, disk});
}

}  // namespace

DiskTraffic StepLoad::activation_traffic(const Grouping& grouping) const {
  const double spilled = spilled_activations(*this, grouping.stored_bytes) *
                         static_cast<double>(micro_batches) / static_cast<double>(grouping.size);
  const double displaced = spilled_state(*this, grouping.stored_bytes) - spilled_state(*this, 0);
  return {spilled + displaced * kSpilledState.read_bytes,
          spilled + displaced * kSpilledState.written_bytes};
}

// Of those that are about the fastest, it takes the largest that moves about the least.
size_t StepLoad::choose(std::span<const Grouping> options) const {
  const bool is_timed = on_device && pass_seconds > 0 && drive.known();
  std::vector<double> times;
  std::vector<double> moved;
  for (const Grouping& each : options) {
    moved.push_back(seconds_of(*this, each, 0, kUsualDrive));
    times.push_back(is_timed ? seconds_of(*this, each, pass_seconds, drive) : moved.back());
  }
  if (moved.back() == 0) return options.size() - 1;
  const double fastest = std::ranges::min(times);
  for (size_t i = 0; i < options.size(); ++i) {
    if (times[i] > fastest * kTolerance) moved[i] = HUGE_VAL;
  }
  const double least = std::ranges::min(moved);
  return std::ranges::find_if(moved, [&](double each) { return each <= least * kTolerance; }) -
         moved.begin();
}

std::vector<uint64_t> group_sizes(uint64_t micro_batches) {
  std::vector<uint64_t> sizes;
  for (uint64_t size = std::min(micro_batches, kLargestGroup); size > 1; --size) {
    if (divide_up(micro_batches, divide_up(micro_batches, size)) == size) sizes.push_back(size);
  }
  sizes.push_back(1);
  return sizes;
}

}  // namespace spillway::engine
