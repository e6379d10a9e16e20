// What Spillway holds, what it has moved, and what callers have waited for.
#pragma once

#include <string>
#include <vector>

#include "spillway/types.h"

namespace spillway {

struct Traffic {
  // Uses for which this was the highest tier with the bytes. The host and the disk count chunks,
  // and the device tensors. So a hit on the disk is a use that had to wait for a read.
  uint64_t hits = 0;
  // From and to the other tiers.
  uint64_t bytes_in = 0;
  uint64_t bytes_out = 0;
};

struct TierStats {
  // Zero for a tier that is absent, and for a disk with no budget set.
  uint64_t budget_bytes = 0;
  // Whole chunks for the host. For the device and the disk it is the space reserved.
  uint64_t used_bytes = 0;
  uint64_t peak_bytes = 0;
  // Chunks with a valid copy in this tier. One can be on the host and the disk at once.
  PerRole<uint64_t> bytes_by_role;
  PerRole<Traffic> traffic_by_role;
};

// Time that callers spent waiting, by what they waited for.
struct Stalls {
  uint64_t count = 0;
  double disk_seconds = 0;    // a read
  double host_seconds = 0;    // room in host memory
  double update_seconds = 0;  // an optimizer update
  // A copy to or from the device, or room there. A caller that has run ahead of the device waits
  // here too, and the device is busy meanwhile.
  double device_seconds = 0;
  // Other ranks, the network, or a share that its owner was still reading or updating.
  double rank_seconds = 0;

  double seconds() const {
    return disk_seconds + host_seconds + update_seconds + device_seconds + rank_seconds;
  }
};

struct TensorStalls {
  std::string name;
  Stalls stalls;
};

// Counters run from the creation of the store.
struct Stats {
  TierStats device;
  TierStats host;
  TierStats disk;
  uint64_t disk_read_bytes = 0;
  uint64_t disk_written_bytes = 0;
  // Part of disk_read_bytes that no prefetch had asked for, or had found room for, by the time it
  // was needed. A prefetch that only waits for a busy drive does not count.
  uint64_t demand_read_bytes = 0;
  uint64_t uploaded_bytes = 0;
  // Part of uploaded_bytes that no prefetch had asked for by the time it was needed.
  uint64_t demand_uploaded_bytes = 0;
  uint64_t downloaded_bytes = 0;
  // Copied within host memory to make leases contiguous.
  uint64_t relocated_bytes = 0;
  // Of tensors, to and from other ranks.
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;

  Stalls stalls;
  // By the role of the tensor that was waited for. These add up to `stalls`.
  PerRole<Stalls> stalls_by_role;
  // Every name that was waited for, the longest wait first. These add up to `stalls`.
  std::vector<TensorStalls> stalls_by_tensor;

  uint64_t steps = 0;
  uint64_t skipped_steps = 0;

  uint64_t chunk_bytes = 0;
  uint64_t prefetch_depth_bytes = 0;  // as it is now
  // Host memory that is locked against swapping, or will be once touched.
  uint64_t pinned_bytes = 0;
  std::string device_name;  // empty while no device is in use
  std::string io_backend;   // "io_uring" or "threads"
  bool direct_io = false;   // whether every spill folder bypasses the page cache
  std::string simd;         // the instruction set of the update kernels, such as "AVX2"
  // A write to the spill drive has failed for good. A checkpoint on another drive rescues the run.
  bool disk_refuses_writes = false;

  // The longest log of optimizer state at the last step. It is 1 if there was none.
  uint64_t log_length = 1;
  // What the logs hold now, beside the state that they started from.
  uint64_t log_bytes = 0;
  // Elements whose update went into a log, and so did not rewrite their state.
  uint64_t logged_elements = 0;
  // Elements of earlier updates that were computed again from a log.
  uint64_t replayed_elements = 0;

  // The elements that steps have updated, and those of them that were worked out during backward.
  uint64_t updated_elements = 0;
  uint64_t ahead_elements = 0;
  // The steps for which work was done ahead, and those among them that had to drop some of it.
  uint64_t guessed_steps = 0;
  uint64_t wrong_guesses = 0;

  // How many micro-batches were to take turns with each other, when they were last interleaved.
  uint64_t group_size = 1;
  // Of the chunks that are only read from source files, and so take no spill space.
  uint64_t in_place_bytes = 0;
};

}  // namespace spillway
