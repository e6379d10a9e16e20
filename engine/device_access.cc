#include "engine/device_access.h"

#include <algorithm>

#include "core/status.h"

namespace spillway::engine {
namespace {

absl::Status wait_on(tier::Device& device, DeviceStream stream,
                     std::span<const tier::EventPtr> events, tier::Reason reason) {
  for (const tier::EventPtr& event : events) {
    SPILLWAY_RETURN_IF_ERROR(device.wait(stream, *event, reason));
  }
  return absl::OkStatus();
}

// A refusal leaves the engine as it was. Any other error is the device's.
absl::Status explain(Core& core, const absl::Status& status,
                     std::span<const std::shared_ptr<Tensor>> tensors) {
  if (!absl::IsResourceExhausted(status)) return core.fail_device(*tensors.front(), status);
  return with_names(status, tensors);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Borrowing>> DeviceBorrowing::begin(std::shared_ptr<Core> shared_core,
                                                                  std::span<const Range> ranges,
                                                                  DeviceStream stream) {
  Core& core = *shared_core;
  SPILLWAY_ASSIGN_OR_RETURN(DeviceTier* const tier, core.require_device());
  SPILLWAY_RETURN_IF_ERROR(tier->device.check_stream(stream));
  auto self = std::make_unique<DeviceBorrowing>(std::move(shared_core), *tier, stream);
  if (ranges.empty()) return self;
  for (const Range& range : ranges) SPILLWAY_RETURN_IF_ERROR(self->open(range));

  Stalls stall;
  auto claimed = tier->replicas.claim(self->tensors_, stall);
  const Tensor& largest = **std::ranges::max_element(self->tensors_, {}, &Tensor::bytes);
  core.charge(largest, stall);
  if (!claimed.ok()) return explain(core, claimed.status(), self->tensors_);
  self->replicas_ = *std::move(claimed);

  // What is overwritten comes last: from then on its replica is all that counts.
  for (const bool overwritten : {false, true}) {
    for (size_t i = 0; i < ranges.size(); ++i) {
      if ((self->loans_[i].access == Access::kOverwrite) != overwritten) continue;
      SPILLWAY_RETURN_IF_ERROR(self->bring(i));
    }
  }
  SPILLWAY_RETURN_IF_ERROR(self->grant());
  for (size_t i = 0; i < ranges.size(); ++i) {
    const auto& tensor = self->tensors_[i];
    const Loan& loan = self->loans_[i];
    if (tensor->role == Role::kActivation) {
      if (loan.access == Access::kRead) continue;
      tier->replicas.expect(tensor->id, core.prefetcher.now(), core.prefetcher.latest_next_use());
    } else if (!tensor->is_gradient()) {
      core.prefetcher.use(tensor->subject, {loan.values, loan.access, tensor});
    }
  }
  self->trace_from_now(largest);
  if (core.trace() != nullptr) {
    Stats now;
    tier->replicas.report(now);
    core.trace()->sample("device", now.device.bytes_by_role, now.device.budget_bytes);
  }
  return self;
}

absl::Status DeviceBorrowing::open(const Range& range) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find(range.tensor));
  Tensor& tensor = *found;
  SPILLWAY_ASSIGN_OR_RETURN(const Segment segment,
                            check_range(tensor, range.offset_elements, range.elements));
  const bool partial = segment.end - segment.begin < tensor.elements;
  const Access access = partial && range.access != Access::kRead ? Access::kWrite : range.access;
  if (tensor.is_gradient()) SPILLWAY_RETURN_IF_ERROR(core_->await_downloads(tensor));

  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(check_one_tier(tensor, Tier::kDevice, access));
  SPILLWAY_RETURN_IF_ERROR(make_current(*core_, tensor, access));
  ++tensor.leases.device;
  if (access != Access::kRead) ++tensor.leases.device_writers;
  tensors_.push_back(found);
  loans_.push_back({segment, access, tensor.values});
  return absl::OkStatus();
}

absl::Status DeviceBorrowing::bring(size_t loan) {
  Replica& replica = *replicas_[loan];
  const bool overwritten = loans_[loan].access == Access::kOverwrite;
  Stalls stall;
  std::optional<std::vector<tier::EventPtr>> pending;
  while (!(pending = tier_.replicas.await_arrival(replica, overwritten, stall))) {
    SPILLWAY_RETURN_IF_ERROR(tier_.uploader.upload(replica, stall));
  }
  core_->charge(*replica.tensor, stall);
  return core_->fail_device(
      *replica.tensor, wait_on(tier_.device, stream_, *pending, tier::Reason::kBlockBeforeLease));
}

// From here on, other writers leave their download to this lease, whose pin keeps the replica.
absl::Status DeviceBorrowing::grant() {
  granted_ = true;
  absl::Status status;
  for (size_t i = 0; i < loans_.size(); ++i) {
    if (loans_[i].access == Access::kRead) continue;
    Tensor& tensor = *tensors_[i];
    {
      const MutexLock lock(tensor.mutex);
      ++tensor.leases.granted_device_writers;
    }
    // A reader can share the replica with a download, and a writer would tear it.
    status.Update(core_->await_downloads(tensor));
  }
  return status;
}

std::span<std::byte> DeviceBorrowing::bytes(size_t range) const {
  const size_t width = size_of(tensors_[range]->dtype);
  const auto [begin, end] = loans_[range].range;
  return {replicas_[range]->data + begin * width, (end - begin) * width};
}

DeviceBorrowing::~DeviceBorrowing() {
  tier::EventPtr last_use;
  if (granted_) {
    auto recorded = tier_.device.record(stream_);
    if (core_->fail_device(*tensors_.front(), recorded.status()).ok()) last_use = *recorded;
  }
  for (size_t i = 0; i < loans_.size(); ++i) {
    Tensor& tensor = *tensors_[i];
    const MutexLock lock(tensor.mutex);
    --tensor.leases.device;
    if (loans_[i].access == Access::kRead) continue;
    --tensor.leases.device_writers;
    if (!granted_) continue;
    // Writers whose leases overlap share one download, after the last of them.
    if (last_use) tensor.unsent_writes.push_back(last_use);
    if (--tensor.leases.granted_device_writers > 0 || !last_use) continue;
    tier_.replicas.begin_download(*replicas_[i]);
    tier_.downloader.enqueue({replicas_[i], std::exchange(tensor.unsent_writes, {})});
  }
  if (!replicas_.empty()) tier_.replicas.release(replicas_, claimer_, stream_, last_use);
}

absl::Status hand_in(Core& core, const std::shared_ptr<Tensor>& gradient, const std::byte* values,
                     DeviceStream stream) {
  SPILLWAY_ASSIGN_OR_RETURN(DeviceTier* const tier, core.require_device());
  SPILLWAY_RETURN_IF_ERROR(tier->device.check_stream(stream));
  Stalls stall;
  const absl::StatusOr<ReplicaPtr> staged = tier->replicas.stage(gradient, stall);
  core.charge(*gradient, stall);
  if (!staged.ok()) return explain(core, staged.status(), {&gradient, 1});

  Replica& replica = **staged;
  const absl::StatusOr<tier::EventPtr> ready = [&]() -> absl::StatusOr<tier::EventPtr> {
    const auto pending = tier->replicas.await_arrival(replica, /*overwritten=*/true, stall);
    SPILLWAY_RETURN_IF_ERROR(
        wait_on(tier->device, stream, *pending, tier::Reason::kBlockBeforeHandIn));
    SPILLWAY_RETURN_IF_ERROR(tier->device.copy(stream, tier::Direction::kWithin, replica.data,
                                               values, gradient->bytes()));
    return tier->device.record(stream);
  }();
  if (!ready.ok()) {
    tier->replicas.end_download(replica);
    return core.fail_device(*gradient, ready.status());
  }
  core.prefetcher.use(gradient->subject, {});
  tier->downloader.enqueue({*staged, {*ready}, /*adds=*/true});
  return absl::OkStatus();
}

}  // namespace spillway::engine
