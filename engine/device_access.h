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

  absl::Status open(const Range& range, bool as_tile);
  absl::Status claim_and_bring(const Tensor& largest);
  absl::Status bring(size_t loan);
  absl::Status grant();
  void note_use(const Region& region, const Loan& loan) const;

  DeviceTier& tier_;
  const DeviceStream stream_;
  const std::thread::id claimer_ = std::this_thread::get_id();
  // One of each for a range.
  absl::InlinedVector<Region, 3> regions_;
  absl::InlinedVector<Loan, 3> loans_;
  Replicas::Claim replicas_;
  bool granted_ = false;
  bool needs_event_ = true;  // at its end
};

// Adds the values to that region of a gradient in the background. Without an owner that keeps them,
// they are first copied aside on the stream.
absl::Status hand_in(Core& core, const Region& gradient, const std::byte* values,
                     DeviceStream stream, std::shared_ptr<const void> owner);

}  // namespace spillway::engine
