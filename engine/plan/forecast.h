// The planner for a run that cannot be rehearsed: the same ledger, from the tensors' sizes alone.
#pragma once

#include <optional>
#include <vector>

#include "core/config/settings.h"
#include "tier/disk/drive_meter.h"

namespace spillway::engine {

struct Workload {
  struct Tensors {
    DType dtype = DType::kBFloat16;
    uint64_t elements = 0;
    uint64_t count = 1;
  };
  std::vector<Tensors> trained;
  uint64_t micro_batches = 1;
  int ranks = 1;
  RuleOptions rule;
  // If the micro-batches are interleaved, this is what each saves for backward.
  std::optional<uint64_t> activation_bytes;
};

// Of a step in a steady run, on the rank that has the most. Of activations it has only the traffic
// that interleaving adds.
struct Forecast {
  uint64_t parameters = 0;  // of the whole model
  uint64_t own_parameters = 0;
  uint64_t weight_bytes = 0;  // of the whole model
  PerRole<uint64_t> bytes;
  // What stays in host memory from one use to the next, and on the device.
  PerRole<uint64_t> host_bytes;
  uint64_t device_bytes = 0;
  // The smallest host budgets that work, and that need no disk.
  uint64_t least_host_bytes = 0;
  uint64_t roomy_host_bytes = 0;
  uint64_t spill_bytes = 0;  // that are reserved
  uint64_t checkpoint_bytes = 0;

  int log_length = 1;
  uint64_t log_bytes = 0;  // of spill space, which the log takes beside `spill_bytes`

  uint64_t group_size = 1;  // of the micro-batches that take turns

  uint64_t read_bytes = 0;
  uint64_t written_bytes = 0;
  // Those of the two that the first group does not wait for.
  uint64_t later_read_bytes = 0;
  uint64_t later_written_bytes = 0;
  // The share of the update's traffic that may be done under backward. It is that of the pieces
  // which do not fold.
  double ahead_share = 0;
  bool always_ahead = false;   // even if the passes need all the CPUs
  double kernel_passes = 1;    // over each parameter
  uint64_t link_bytes = 0;     // in the busier direction
  uint64_t network_bytes = 0;  // sent, and as many received
};

// The shares of their own speeds that passes on the CPUs and the drive keep while both run.
struct Sharing {
  double computing = 1;
  double drive = 1;
};

struct Rates {
  double disk_bytes_per_second = 0;  // read and written together
  double parameters_per_second = 0;  // of the update, on state in memory
  double link_bytes_per_second = 0;  // zero for no GPU
  int cpus = 1;
  double network_bytes_per_second = 0;  // each way; zero if it is not known
  double pass_seconds = 0;  // forward and backward of one micro-batch, with everything in memory
  std::optional<Sharing> sharing;  // if it was measured
  tier::DriveRates drive;          // each by itself, with the writes sustained
};

// `free_bytes` are those of the spill folders.
Forecast forecast(const Settings& settings, const Workload& workload, const Rates& rates = {},
                  uint64_t free_bytes = UINT64_MAX);

double step_seconds(const Forecast& forecast, const Workload& workload, const Rates& rates);

}  // namespace spillway::engine
