// This rank's dealings with the others: barriers, and reading and sending bytes.
#pragma once

#include "engine/access/group.h"
#include "engine/ranks/gatherer.h"

namespace spillway::engine {

// Waits are charged to the `subject`. Safe from several threads.
class Peers {
 public:
  Peers(const HostCopies& copies, StallLog& stalls, Health& health, Exchange& exchange,
        Gatherer& gatherer)
      : copies_(copies),
        stalls_(stalls),
        health_(health),
        exchange_(exchange),
        gatherer_(gatherer) {}

  // As Group::barrier. Values may change at a barrier, so it drops the gathered copies.
  absl::StatusOr<Barrier> barrier(const std::string& what, const absl::StatusOr<std::string>& own,
                                  const Tensor* subject = nullptr);
  absl::Status agree(const std::string& what, const absl::Status& own = {},
                     const Tensor* subject = nullptr);
  // Makes an error final on every rank, since this one can no longer do its part. It passes OK
  // through.
  absl::Status fail(const absl::Status& error) { return health_.fail(error); }

  absl::Status read(const Tensor& subject, const Slice& slice, std::byte* bytes);
  // With a stream, the bytes are on the device.
  absl::Status send(const Tensor& subject, const Slice& slice, const std::byte* bytes,
                    std::optional<DeviceStream> stream = {});
  // Sends the part of a copy that the slice names.
  absl::Status send_copy(const GatheredCopy& copy, const Slice& slice);
  // The same for a gradient that is still on its way down from the device. It is sent at the next
  // call of this, with or without a copy, or at the next barrier.
  absl::Status send_later(CopyPtr copy, const Slice& slice = {});

 private:
  const HostCopies& copies_;
  StallLog& stalls_;
  Health& health_;
  Exchange& exchange_;
  Gatherer& gatherer_;

  std::mutex barrier_turn_;  // it is held for as long as a Barrier exists
  Mutex mutex_;
  std::pair<CopyPtr, Slice> unsent_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway::engine
