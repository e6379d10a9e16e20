// What a log of optimizer state costs at each length, and which length is best.
#pragma once

#include <cstdint>

#include "optim/update_rule.h"
#include "tier/disk/drive_meter.h"

namespace spillway::engine {

// A longer log would save few writes.
inline constexpr int kMaxLogLength = 8;

// The longest log whose entries can all be pinned beside the other arrays of an update. Weights
// that start at an offset take more chunks.
int longest_log_for(const optim::UpdateRule& rule, const RuleOptions& options, DType weight_dtype,
                    DType gradient_dtype, bool at_offset = false);

struct DiskTraffic {
  double read_bytes = 0;
  double written_bytes = 0;
};

// Some parameters whose state is on the drive.
struct LogLoad {
  // Of an update, as a mean over the log's cycle. It leaves out what the passes read again.
  DiskTraffic traffic(int length) const;
  // What the log takes on the drive.
  double room_bytes(int length) const {
    return length > 1 ? weight_bytes + (length - 1) * gradient_bytes : 0;
  }
  // How often an update runs the kernel.
  static double passes(int length) { return (length + 1) / 2.0; }
  // Of the lengths up to `longest` that are about as fast as any, the one that writes least. The
  // cores take `pass_seconds` for one pass of the kernel, which is zero if that is not known.
  int best_length(int longest, const tier::DriveRates& drive, double pass_seconds) const;

  double weight_bytes = 0;
  double gradient_bytes = 0;
  double state_bytes = 0;  // the masters included
  // The share of the weights and gradients that does not stay in memory either.
  double spilled_share = 0;
};

}  // namespace spillway::engine
