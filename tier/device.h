// The seam to the accelerator. The implementation is chosen by which file is linked.
#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>

#include "spillway/config.h"
#include "spillway/stats.h"

namespace spillway::tier {

class Device {
 public:
  virtual ~Device() = default;

  // Keeps host memory at fixed physical addresses, as far as the limits allow, until `unpin`.
  // Returns how many of its leading bytes that covers. Contents are unchanged.
  virtual absl::StatusOr<uint64_t> pin(std::span<std::byte> host) = 0;
  virtual void unpin(std::span<std::byte> host) = 0;

  virtual TierStats stats() const = 0;
};

absl::StatusOr<std::unique_ptr<Device>> open_device(const Config& config);

}  // namespace spillway::tier
