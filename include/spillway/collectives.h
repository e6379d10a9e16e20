// What an engine needs of a group of processes, to share a model among them.
#pragma once

#include <absl/status/status.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

namespace spillway {

// One engine has it to itself, and calls it from one thread at a time, in the same order on every
// rank. So it must not share a communicator with anything else. All memory is the host's. A call
// returns once its results are there, or fails within `timeout()`. It throws nothing. A function
// that a later version adds will have a default.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  // Also how long a caller waits for ranks that are alive and do something else.
  virtual std::chrono::milliseconds timeout() const = 0;

  // `all` gets each rank's `own`, in the order of the ranks. They are of one size, and small.
  virtual absl::Status all_gather(std::span<const std::byte> own, std::span<std::byte> all) = 0;

  // Each buffer has a part for each rank, this one included, end to end. No part is empty.
  virtual absl::Status all_to_all(std::span<const std::byte> sent,
                                  std::span<const uint64_t> sent_bytes,
                                  std::span<std::byte> received,
                                  std::span<const uint64_t> received_bytes) = 0;
};

}  // namespace spillway
