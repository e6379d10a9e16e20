#include "engine/device_access.h"

#include <absl/cleanup/cleanup.h>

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
absl::Status explain(Core& core, const absl::Status& status, std::span<const Region> regions) {
  if (!absl::IsResourceExhausted(status)) return core.fail_device(*regions.front().tensor, status);
  std::vector<std::shared_ptr<Tensor>> tensors;
  for (const Region& region : regions) tensors.push_back(region.tensor);
  return with_names(status, tensors);
}

// Copies the values into the device budget, on the stream.
absl::StatusOr<ReplicaPtr> stage(Core& core, DeviceTier& tier, const Region& gradient,
                                 const std::byte* values, DeviceStream stream, Stalls& stalls) {
  absl::StatusOr<ReplicaPtr> staged = tier.replicas.stage(gradient, stalls);
  if (!staged.ok()) return explain(core, staged.status(), {&gradient, 1});
  Replica& replica = **staged;
  const auto pending = tier.replicas.await_arrival(replica, /*overwritten=*/true, stalls);
  absl::Status status = wait_on(tier.device, stream, *pending, tier::Reason::kBlockBeforeHandIn);
  if (status.ok()) {
    status =
        tier.device.copy(stream, tier::Direction::kWithin, replica.data, values, gradient.bytes());
  }
  if (status.ok()) return staged;
  tier.replicas.end_download(replica);
  return core.fail_device(*gradient.tensor, status);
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
  for (const Range& range : ranges) {
    const auto writes = [&](const Range& other) {
      return other.tensor == range.tensor && other.access != Access::kRead;
    };
    SPILLWAY_RETURN_IF_ERROR(self->open(range, range.tile && std::ranges::none_of(ranges, writes)));
  }

  const Tensor& largest = *std::ranges::max_element(self->regions_, {}, &Region::bytes)->tensor;
  if (tier->replicas.claim_resident(self->regions_, self->replicas_)) {
    self->needs_event_ =
        !tier->device.is_lasting(stream) || std::ranges::any_of(self->loans_, [](const Loan& loan) {
          return loan.access != Access::kRead;
        });
  } else {
    SPILLWAY_RETURN_IF_ERROR(self->claim_and_bring(largest));
  }
  SPILLWAY_RETURN_IF_ERROR(self->grant());
  for (size_t i = 0; i < ranges.size(); ++i) self->note_use(self->regions_[i], self->loans_[i]);
  self->trace_from_now(largest);
  if (core.trace() != nullptr) {
    Stats now;
    tier->replicas.report(now);
    core.trace()->sample("device", now.device.bytes_by_role, now.device.budget_bytes);
  }
  return self;
}

absl::Status DeviceBorrowing::claim_and_bring(const Tensor& largest) {
  Stalls stall;
  const absl::Status claimed = tier_.replicas.claim(regions_, replicas_, stall);
  core_->charge(largest, stall);
  if (!claimed.ok()) return explain(*core_, claimed, regions_);
  // What is overwritten comes last: from then on its replica is all that counts.
  for (const bool overwritten : {false, true}) {
    for (size_t i = 0; i < loans_.size(); ++i) {
      if ((loans_[i].access == Access::kOverwrite) == overwritten)
        SPILLWAY_RETURN_IF_ERROR(bring(i));
    }
  }
  return absl::OkStatus();
}

void DeviceBorrowing::note_use(const Region& region, const Loan& loan) const {
  const Tensor& tensor = *region.tensor;
  Prefetcher& prefetcher = core_->prefetcher;
  if (tensor.role == Role::kActivation) {
    if (loan.access == Access::kRead) return;
    tier_.replicas.expect(region.key(), prefetcher.now(), prefetcher.latest_next_use());
  } else if (!tensor.is_gradient()) {
    prefetcher.use(tensor.subject, {loan.values, loan.access, region.tensor, region.offset_bytes(),
                                    region.bytes()});
  }
}

absl::Status DeviceBorrowing::open(const Range& range, bool as_tile) {
  SPILLWAY_ASSIGN_OR_RETURN(auto found, core_->find(range.tensor));
  Tensor& tensor = *found;
  SPILLWAY_ASSIGN_OR_RETURN(const Segment segment,
                            check_range(tensor, range.offset_elements, range.elements));
  const bool partial = segment.end - segment.begin < tensor.elements;
  const Access access = partial && range.access != Access::kRead ? Access::kWrite : range.access;
  // The host's copy is what a tile is made from, so it has to have what was written on the device.
  if (tensor.is_gradient() || as_tile) SPILLWAY_RETURN_IF_ERROR(core_->await_downloads(tensor));

  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(check_one_tier(tensor, Tier::kDevice, access));
  as_tile &= tensor.leases.device_writers == 0;
  const Segment elements = as_tile ? segment : Segment{0, tensor.elements};
  SPILLWAY_RETURN_IF_ERROR(make_current(*core_, tensor, access, elements.end));
  ++tensor.leases.device;
  if (access != Access::kRead) {
    ++tensor.leases.device_writers;
    tensor.note_change();
  }
  loans_.push_back({segment, access, tensor.values});
  regions_.push_back({std::move(found), elements});
  return absl::OkStatus();
}

absl::Status DeviceBorrowing::bring(size_t loan) {
  Replica& replica = *replicas_[loan];
  const bool overwritten = loans_[loan].access == Access::kOverwrite;
  Stalls stall;
  std::optional<std::vector<tier::EventPtr>> pending;
  bool blank = false;  // its block still has the bytes of its last tenant
  while (!(pending = tier_.replicas.await_arrival(replica, blank, stall))) {
    blank = overwritten;
    if (!blank) SPILLWAY_RETURN_IF_ERROR(tier_.uploader.upload(replicas_[loan], stall));
  }
  // A gradient may change as soon as the lease has ended, and does not wait for uploads to do so.
  if (replica.region.tensor->is_gradient()) tier_.uploader.await_copies(stall);
  core_->charge(*replica.region.tensor, stall);
  absl::Status status = wait_on(tier_.device, stream_, *pending, tier::Reason::kBlockBeforeLease);
  if (status.ok() && blank)
    status = tier_.device.zero(stream_, {replica.data, replica.region.bytes()});
  return core_->fail_device(*replica.region.tensor, status);
}

// From here on, other writers leave their download to this lease, whose pin keeps the replica.
absl::Status DeviceBorrowing::grant() {
  granted_ = true;
  absl::Status status;
  for (size_t i = 0; i < loans_.size(); ++i) {
    if (loans_[i].access == Access::kRead) continue;
    Tensor& tensor = *regions_[i].tensor;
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
  const size_t width = size_of(regions_[range].tensor->dtype);
  const auto [begin, end] = loans_[range].range;
  return {replicas_[range]->data + (begin - regions_[range].elements.begin) * width,
          (end - begin) * width};
}

DeviceBorrowing::~DeviceBorrowing() {
  tier::EventPtr last_use;
  if (granted_ && needs_event_) {
    auto recorded = tier_.device.record(stream_);
    if (core_->fail_device(*regions_.front().tensor, recorded.status()).ok()) last_use = *recorded;
  }
  for (size_t i = 0; i < loans_.size(); ++i) {
    Tensor& tensor = *regions_[i].tensor;
    const MutexLock lock(tensor.mutex);
    --tensor.leases.device;
    if (loans_[i].access == Access::kRead) continue;
    --tensor.leases.device_writers;
    if (!granted_) continue;
    // Writers whose leases overlap share one download, after the last of them.
    if (last_use) tensor.unsent_writes.push_back(last_use);
    if (--tensor.leases.granted_device_writers > 0 || !last_use) continue;
    tier_.replicas.begin_download(*replicas_[i]);
    tier_.downloader.enqueue(
        {regions_[i], replicas_[i]->data, replicas_[i], std::exchange(tensor.unsent_writes, {})});
  }
  if (!replicas_.empty()) tier_.replicas.release(replicas_, claimer_, stream_, last_use);
}

absl::Status hand_in(Core& core, const Region& gradient, const std::byte* values,
                     DeviceStream stream, std::shared_ptr<const void> owner) {
  SPILLWAY_ASSIGN_OR_RETURN(DeviceTier* const tier, core.require_device());
  SPILLWAY_RETURN_IF_ERROR(tier->device.check_stream(stream));
  Stalls stall;
  const absl::Cleanup charge = [&] { core.charge(*gradient.tensor, stall); };
  Download download{.region = gradient, .values = values, .adds = true};
  if (!owner) {
    SPILLWAY_ASSIGN_OR_RETURN(download.replica,
                              stage(core, *tier, gradient, values, stream, stall));
    download.values = download.replica->data;
  }
  const absl::StatusOr<tier::EventPtr> ready = tier->device.record(stream);
  if (!ready.ok()) {
    if (download.replica) tier->replicas.end_download(*download.replica);
    return core.fail_device(*gradient.tensor, ready.status());
  }
  download.ready = {*ready};
  if (gradient.is_whole()) core.prefetcher.use(gradient.tensor->subject, {});
  tier->downloader.enqueue(std::move(download), std::move(owner));
  // This is what holds back a backward pass that is launched far ahead of the device.
  tier->downloader.return_loans(tier->replicas.loan_bytes(), 1, stall);
  return absl::OkStatus();
}

}  // namespace spillway::engine
