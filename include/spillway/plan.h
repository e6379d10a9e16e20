// What a dry run says about the run to come.
#pragma once

#include <string>

#include "spillway/types.h"

namespace spillway {

struct TierPlan {
  // The most that Spillway held, in all and of each role. The roles peak at different moments.
  uint64_t peak_bytes = 0;
  PerRole<uint64_t> bytes_by_role;
  // The most that the rest of the process had resident, or others used of the card.
  uint64_t outside_bytes = 0;
  // The most of the two together: for the host, the peak RSS.
  uint64_t total_bytes = 0;
  // The smallest settings under which the run works, with its chunks and tiles as they are. Zero
  // for a tier that it does not use. The disk's budget is for the present host budget.
  Bytes min_budget;
  Bytes min_limit;
};

struct Plan {
  // If so, Spillway has room for every batch up to the sizes that were tried, and has reserved the
  // disk for them. Memory outside Spillway is an estimate: it may be larger for a smaller batch.
  bool fits = false;
  // Why not. The step stopped there, so the figures below are only lower bounds.
  std::string problem;

  TierPlan device;
  TierPlan host;
  TierPlan disk;

  // Of the slowest step that was tried, once the order of use is known. A dry run keeps no log of
  // optimizer state, so its time is that of a step without one. The bytes are those with the log.
  double step_seconds = 0;
  uint64_t disk_read_bytes = 0;
  uint64_t disk_written_bytes = 0;
  // At that pace, in the decimal units of a drive's rated endurance.
  double terabytes_written_per_day = 0;
  uint64_t log_length = 1;
};

// For people to read.
std::string to_string(const Plan& plan);

}  // namespace spillway
