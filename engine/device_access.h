// Leases and gradient hand-ins in device memory, ordered on the caller's stream.
#pragma once

#include "engine/access.h"
#include "engine/device_tier.h"

namespace spillway::engine {

class DeviceBorrowing final : public Borrowing {
 public:
  static absl::StatusOr<std::unique_ptr<Borrowing>> begin(std::shared_ptr<Core> core,
                                                          std::span<const Range> ranges,
                                                          DeviceStream stream);
  DeviceBorrowing(std::shared_ptr<Core> core, DeviceTier& tier, DeviceStream stream)
      : Borrowing(std::move(core)), tier_(tier), stream_(stream) {}
  ~DeviceBorrowing() override;

  std::span<std::byte> bytes(size_t range) const override;

 private:
  struct Loan {
    Segment range;
    Access access;
    BufferPtr values;
  };

  absl::Status open(const Range& range);
  absl::Status bring(size_t loan);
  absl::Status grant();

  DeviceTier& tier_;
  const DeviceStream stream_;
  const std::thread::id claimer_ = std::this_thread::get_id();
  // One of each for a range.
  absl::InlinedVector<std::shared_ptr<Tensor>, 2> tensors_;
  absl::InlinedVector<Loan, 2> loans_;
  std::vector<ReplicaPtr> replicas_;
  bool granted_ = false;
};

// Copies the values aside on the stream, and adds them to the gradient in the background.
absl::Status hand_in(Core& core, const std::shared_ptr<Tensor>& gradient, const std::byte* values,
                     DeviceStream stream);

}  // namespace spillway::engine
