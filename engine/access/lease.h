// Leases. Each range is first opened as a part of a tensor that this process stores. Then all the
// parts are placed together, in host memory or on the device.
#pragma once

#include <absl/container/inlined_vector.h>

#include "engine/access/local_tensors.h"
#include "engine/access/registry.h"

namespace spillway::engine {

// What a spillway::Lease holds.
class OpenLease {
 public:
  using Parts = absl::InlinedVector<LeasePart, 3>;

  virtual ~OpenLease() {
    if (trace_ != nullptr) trace_->span("compute", largest().name(), granted_at_);
  }
  virtual std::span<std::byte> bytes(size_t range) const = 0;
  float scale(size_t range) const { return parts_[range].scale.value_or(1); }

 protected:
  friend class Leases;
  explicit OpenLease(Parts parts) : parts_(std::move(parts)) {}

  // Gives every part its memory, or fails. There is at least one.
  virtual absl::Status place() = 0;
  // Waits are charged to this one.
  const Tensor& largest() const;
  absl::Status with_names(const absl::Status& status) const;

  Parts parts_;
  // How many of the parts count among their tensors' leases.
  size_t entered_ = 0;

 private:
  // The trace shows the time for which a lease is held as the caller's computing.
  TraceLog* trace_ = nullptr;
  TraceLog::Clock::time_point granted_at_;
};

// Safe from several threads.
class Leases {
 public:
  Leases(tier::TensorStore& store, const tier::OptionalDevice& device, Schedule& schedule,
         const HostCopies& copies, Masters& masters, const LocalTensors& tensors,
         const Registry& registry)
      : store_(store),
        device_(device),
        schedule_(schedule),
        copies_(copies),
        masters_(masters),
        tensors_(tensors),
        registry_(registry) {}

  // With a stream, it is on the device.
  absl::StatusOr<std::unique_ptr<OpenLease>> open(std::span<const Range> ranges,
                                                  std::optional<DeviceStream> stream) const;

 private:
  class OnHost;
  class OnDevice;

  absl::StatusOr<std::unique_ptr<OpenLease>> try_open(std::span<const Range> ranges,
                                                      std::optional<DeviceStream> stream) const;
  // In host_lease.cc and device_lease.cc.
  std::unique_ptr<OpenLease> make_on_host(OpenLease::Parts parts) const;
  std::unique_ptr<OpenLease> make_on_device(OpenLease::Parts parts, DeviceStream stream) const;

  tier::TensorStore& store_;
  const tier::OptionalDevice& device_;
  Schedule& schedule_;
  const HostCopies& copies_;
  Masters& masters_;
  const LocalTensors& tensors_;
  const Registry& registry_;
};

}  // namespace spillway::engine
