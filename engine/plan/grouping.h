// Weighs what a group of micro-batches saves in weights and gradients against what its activations
// cost. Plain arithmetic.
#pragma once

#include <span>
#include <vector>

#include "engine/train/log_length.h"

namespace spillway::engine {

struct Grouping {
  uint64_t size = 1;
  // Of the activations that such a group gives to the store.
  double stored_bytes = 0;
  // See Blocks.
  double repeated_share = 0;
};

struct StepLoad {
  // Reading and writing a group's activations, and the state that they push out in a step.
  DiskTraffic activation_traffic(const Grouping& grouping) const;
  // The index of the best. The options fall in size, and the last is the plain loop.
  size_t choose(std::span<const Grouping> options) const;

  uint64_t micro_batches = 1;
  // These two are of the whole model, and the rest of one rank.
  double weight_bytes = 0;
  double gradient_bytes = 0;
  double state_bytes = 0;
  double host_bytes = 0;
  double device_bytes = 0;
  bool on_device = false;
  int ranks = 1;
  // Of one micro-batch's passes. It counts only on a device, where they leave the CPUs free.
  double pass_seconds = 0;
  tier::DriveRates drive;
};

// The sizes that divide that many about evenly, from the largest down to 1.
std::vector<uint64_t> group_sizes(uint64_t micro_batches);

}  // namespace spillway::engine
