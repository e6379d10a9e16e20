// What an engine needs of a group of processes, to share a model among them.
#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

#include "spillway/types.h"

namespace spillway {

// What collectives that run between GPUs add, so that weights are gathered and gradients reduced
// there. Only a rank's own share then crosses its link. All memory here is the device's, and all
// work follows what is on `stream()`. The rules of Collectives hold too.
class DeviceCollectives {
 public:
  virtual ~DeviceCollectives() = default;

  // The index of this rank's GPU, which the engine then uses.
  virtual int device() const = 0;
  // One that nothing else uses.
  virtual DeviceStream stream() const = 0;
  // For the buffers of the exchange. It is called once, and the memory lasts as long as this
  // object.
  virtual absl::StatusOr<std::byte*> allocate(uint64_t bytes) = 0;

  // As that of Collectives.
  virtual absl::Status all_to_all(std::span<const std::byte> sent,
                                  std::span<const uint64_t> sent_bytes,
                                  std::span<std::byte> received,
                                  std::span<const uint64_t> received_bytes) = 0;
  // Sums the addends in fp32 and in their order, multiplies that by the fp32 value of 1 over the
  // number of ranks, and rounds it to `dtype`. The result may be the first addend. It need not
  // wait.
  virtual absl::Status mean(DType dtype, std::span<const std::byte* const> addends,
                            std::span<std::byte> result) = 0;
};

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

  // If it is not null, which is the same on every rank, it carries all tensors in place of
  // `all_to_all`. It lasts as long as this object.
  virtual DeviceCollectives* on_device() { return nullptr; }
};

}  // namespace spillway
