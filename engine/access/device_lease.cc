// Leases in device memory, ordered on the caller's stream.

#include <algorithm>

#include "core/status.h"
#include "engine/access/lease.h"

namespace spillway::engine {

class Leases::OnDevice final : public OpenLease {
 public:
  OnDevice(const Leases& home, Parts parts, DeviceStream stream)
      : OpenLease(std::move(parts)), home_(home), device_(*home.device_.get()), stream_(stream) {}
  ~OnDevice() override;

  std::span<std::byte> bytes(size_t range) const override {
    const tier::Region wanted = region_of(parts_[range].tensor, parts_[range].range);
    return {replicas_[range]->data + (wanted.offset_bytes - regions_[range].offset_bytes),
            wanted.bytes};
  }

 private:
  static bool writes(const LeasePart& part) { return part.access != Access::kRead; }

  absl::Status place() override;
  absl::Status enter(LeasePart& part);
  absl::Status claim_and_bring();
  absl::Status bring(size_t index);
  absl::Status grant();
  void note_use(size_t index) const;

  const Leases& home_;
  tier::DeviceTier& device_;
  const DeviceStream stream_;
  const std::thread::id claimer_ = std::this_thread::get_id();
  // One of each for a part: what is on the device for it, and the host's copy.
  absl::InlinedVector<tier::Region, 3> regions_;
  absl::InlinedVector<BufferPtr, 3> values_;
  tier::Replicas::Claim replicas_;
  bool granted_ = false;
  bool needs_event_ = true;  // at its end
};

absl::Status Leases::OnDevice::place() {
  for (; entered_ < parts_.size(); ++entered_) SPILLWAY_RETURN_IF_ERROR(enter(parts_[entered_]));
  if (device_.replicas.claim_resident(regions_, replicas_)) {
    needs_event_ = !device_.device.is_lasting(stream_) || std::ranges::any_of(parts_, writes);
  } else {
    SPILLWAY_RETURN_IF_ERROR(claim_and_bring());
  }
  SPILLWAY_RETURN_IF_ERROR(grant());
  for (size_t i = 0; i < parts_.size(); ++i) note_use(i);
  if (TraceLog* const trace = home_.store_.trace().get()) {
    Stats now;
    device_.replicas.report(now);
    trace->sample("device", now.device.bytes_by_role, now.device.budget_bytes);
  }
  return absl::OkStatus();
}

absl::Status Leases::OnDevice::enter(LeasePart& part) {
  Tensor& tensor = *part.tensor;
  if (part.range.size() < tensor.elements && writes(part)) part.access = Access::kWrite;
  bool as_tile = part.tile && std::ranges::none_of(parts_, [&](const LeasePart& other) {
                   return other.tensor == part.tensor && writes(other);
                 });
  // A tile is made from the host's copy, so that has to have what was written on the device.
  if (tensor.is_gradient() || as_tile)
    SPILLWAY_RETURN_IF_ERROR(home_.copies_.await_downloads(tensor));

  const MutexLock lock(tensor.mutex);
  as_tile &= tensor.leases.device_writers == 0;
  const Segment elements = as_tile ? part.range : Segment{0, tensor.elements};
  SPILLWAY_RETURN_IF_ERROR(home_.tensors_.make_current(tensor, Tier::kDevice, part, elements.end));
  ++tensor.leases.device;
  if (writes(part)) {
    ++tensor.leases.device_writers;
    tensor.note_change();
  }
  regions_.push_back(region_of(part.tensor, elements));
  values_.push_back(tensor.values);
  return absl::OkStatus();
}

absl::Status Leases::OnDevice::claim_and_bring() {
  Stalls stall;
  const absl::Status claimed = device_.replicas.claim(regions_, replicas_, stall);
  home_.copies_.charge(largest(), stall);
  // A refusal leaves the engine as it was. Any other error is the device's.
  if (absl::IsResourceExhausted(claimed)) return with_names(claimed);
  SPILLWAY_RETURN_IF_ERROR(device_.replicas.fail(*parts_[0].tensor, claimed));
  // What is overwritten comes last: from then on its replica is all that counts.
  for (const bool overwritten : {false, true}) {
    for (size_t i = 0; i < parts_.size(); ++i) {
      if ((parts_[i].access == Access::kOverwrite) == overwritten)
        SPILLWAY_RETURN_IF_ERROR(bring(i));
    }
  }
  return absl::OkStatus();
}

absl::Status Leases::OnDevice::bring(size_t index) {
  const Tensor& tensor = *parts_[index].tensor;
  tier::Replica& replica = *replicas_[index];
  Stalls stall;
  std::optional<std::vector<tier::EventPtr>> pending;
  bool blank = false;  // its block still has the bytes of its last tenant
  while (!(pending = device_.replicas.await_arrival(replica, blank, stall))) {
    blank = parts_[index].access == Access::kOverwrite;
    if (blank) continue;
    const Tick next_use = home_.schedule_.host_next_use(tensor, home_.schedule_.now() + 1);
    SPILLWAY_RETURN_IF_ERROR(device_.uploader.run({replicas_[index], nullptr, next_use}, stall));
  }
  // A gradient may change as soon as the lease has ended, and does not wait for uploads to do so.
  if (tensor.is_gradient()) device_.uploader.await_copies(stall);
  home_.copies_.charge(tensor, stall);
  absl::Status status;
  for (const tier::EventPtr& event : *pending)
    status.Update(device_.device.wait(stream_, *event, tier::Reason::kBlockBeforeLease));
  if (status.ok() && blank)
    status = device_.device.zero(stream_, {replica.data, replica.region.bytes});
  return device_.replicas.fail(tensor, status);
}

// From here on, other writers leave their download to this lease, whose pin keeps the replica.
absl::Status Leases::OnDevice::grant() {
  granted_ = true;
  absl::Status status;
  for (const LeasePart& part : parts_) {
    if (!writes(part)) continue;
    Tensor& tensor = *part.tensor;
    {
      const MutexLock lock(tensor.mutex);
      ++tensor.leases.granted_device_writers;
    }
    // A reader can share the replica with a download, and a writer would tear it.
    status.Update(home_.copies_.await_downloads(tensor));
  }
  return status;
}

void Leases::OnDevice::note_use(size_t index) const {
  const LeasePart& part = parts_[index];
  const tier::Region& region = regions_[index];
  Schedule& schedule = home_.schedule_;
  if (part.tensor->role == Role::kActivation) {
    if (writes(part))
      device_.replicas.expect(region.key(), schedule.now(), schedule.latest_next_use());
  } else if (part.tensor->is_gradient()) {
    schedule.use_gradient(part.tensor->use_key,
                          {values_[index], region.offset_bytes, region.bytes});
  } else {
    schedule.use(part.tensor->use_key,
                 {{values_[index], region.offset_bytes, region.bytes, part.access}, part.tensor});
  }
}

Leases::OnDevice::~OnDevice() {
  tier::EventPtr last_use;
  if (granted_ && needs_event_) {
    auto recorded = device_.device.record(stream_);
    if (device_.replicas.fail(*parts_[0].tensor, recorded.status()).ok()) last_use = *recorded;
  }
  for (size_t i = 0; i < entered_; ++i) {
    Tensor& tensor = *parts_[i].tensor;
    const MutexLock lock(tensor.mutex);
    --tensor.leases.device;
    if (!writes(parts_[i])) continue;
    --tensor.leases.device_writers;
    if (!granted_) continue;
    // Writers whose leases overlap share one download, after the last of them.
    if (last_use) tensor.unsent_writes.push_back(last_use);
    if (--tensor.leases.granted_device_writers > 0 || !last_use) continue;
    tier::Download download =
        home_.tensors_.download_into(parts_[i].tensor, {0, tensor.elements}, replicas_[i]->data);
    download.replica = replicas_[i];
    download.ready = std::exchange(tensor.unsent_writes, {});
    device_.replicas.begin_download(*replicas_[i]);
    device_.downloader.enqueue(std::move(download));
  }
  if (!replicas_.empty()) device_.replicas.release(replicas_, claimer_, stream_, last_use);
}

std::unique_ptr<OpenLease> Leases::make_on_device(OpenLease::Parts parts,
                                                  DeviceStream stream) const {
  return std::make_unique<OnDevice>(*this, std::move(parts), stream);
}

}  // namespace spillway::engine
