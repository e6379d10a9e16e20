// The exchange's buffers where the collectives run between GPUs.
#pragma once

#include <vector>

#include "engine/ranks/negotiation.h"
#include "tier/device/device.h"

namespace spillway::engine {

// Where a slice's bytes are, or are to be, on the device.
struct DeviceBytes {
  std::byte* data = nullptr;                // of the slice's first; null for a slice on the host
  std::span<const tier::EventPtr> pending;  // work on them that has to come first
};

// Each buffer of the exchange is host memory that has a twin on the device. Tensors move among the
// twins, and only what the host has or needs crosses the link. A host address stands for the same
// place in its twin.
//
// Its copies go on the collectives' stream, and the first error is kept for `finish`. One thread at
// a time uses it, but for the functions that take a stream.
class DeviceLanes {
 public:
  // The memory at `host` is pinned for the device, and `twin` has as much.
  DeviceLanes(DeviceCollectives& collectives, tier::Device& device, int ranks, std::byte* host,
              std::byte* twin)
      : collectives_(collectives), device_(device), ranks_(ranks), host_(host), twin_(twin) {}

  void upload(std::span<const std::byte> bytes);
  void download(std::span<std::byte> bytes);
  void copy(std::span<std::byte> to, const std::byte* from);
  void wait_for(std::span<const tier::EventPtr> events, tier::Reason reason);
  // Puts that owner's part of the slice from its lane into place.
  void unpack(const Slice& slice, int owner, const std::byte* lane, std::byte* target);
  void mean(DType dtype, std::span<std::byte* const> addends, std::span<std::byte> result);
  absl::Status all_to_all(std::span<const std::byte> sent, std::span<const uint64_t> sent_bytes,
                          std::span<std::byte> received, std::span<const uint64_t> received_bytes);
  // Waits for all of those.
  absl::Status finish();

  // The reverse of `unpack`, for all owners. Returns the point on `stream` after which it is done.
  absl::StatusOr<tier::EventPtr> pack(const Slice& slice, const std::byte* source,
                                      std::span<std::byte* const> lanes, DeviceStream stream) const;

 private:
  std::byte* twin_of(const std::byte* host) const { return twin_ + (host - host_); }
  void transfer(tier::Direction direction, std::byte* to, const std::byte* from, uint64_t bytes);

  DeviceCollectives& collectives_;
  tier::Device& device_;
  const DeviceStream stream_ = collectives_.stream();
  const int ranks_;
  std::byte* const host_;
  std::byte* const twin_;
  absl::Status status_;
};

}  // namespace spillway::engine
