// A Config that has been checked, with the machine's defaults filled in.
#pragma once

#include <absl/status/statusor.h>

#include <algorithm>
#include <chrono>

#include "spillway/config.h"

namespace spillway {

// Chunks of the host budget that callers' leases may never hold. It is what one piece of an update
// needs at most, so updates and streamed copies always finish, whatever is leased.
inline constexpr uint64_t kWorkingChunks = 14;

// A budget under a host limit varies. This is the size that defaults are derived from. A limit of
// zero is none.
constexpr uint64_t usual_size_of(uint64_t budget_bytes, uint64_t limit_bytes) {
  return limit_bytes > 0 ? std::min(budget_bytes, limit_bytes / 3) : budget_bytes;
}

// A process's place among those that share a model.
struct Seat {
  int rank = 0;
  int ranks = 1;
  int ranks_here = 1;  // on its machine, which divide the defaults among them
};

struct Settings {
  static absl::StatusOr<Settings> resolve(const Config& config, const Seat& seat = {});
  // One that `resolve` accepts.
  static uint64_t least_host_budget(const Config& config, const Seat& seat);

  uint64_t frames() const { return host_budget_bytes / chunk_bytes; }
  // The chunk size that this Config would have under another host budget.
  uint64_t chunk_bytes_under(uint64_t budget_bytes) const;
  // The `host_budget` that leaves the store that much.
  uint64_t with_exchange(uint64_t store_bytes) const;
  // Whether the host budget shrinks and grows with the rest of the process.
  bool elastic() const { return host_limit_bytes > 0; }

  Config config;
  uint64_t host_budget_bytes = 0;  // at the start; the most that an elastic one can be
  uint64_t host_limit_bytes = 0;   // zero for none
  uint64_t chunk_bytes = 0;
  // The most that goes to another rank at a time, and what all the buffers for that take of
  // `host_budget`. The store has the rest.
  uint64_t lane_bytes = 0;
  uint64_t exchange_bytes = 0;
  int queue_depth = 0;
  int cpus = 0;  // this rank's share of those on offer
  int threads = 0;
  int threads_while_spilling = 0;
  // How long a lease waits for other threads to end theirs before it is refused.
  std::chrono::milliseconds lease_patience = std::chrono::seconds(30);
};

uint64_t prefetch_bytes(const Thresholds& thresholds, uint64_t usual_size_bytes);

absl::Status validate(const Thresholds& thresholds);

}  // namespace spillway
