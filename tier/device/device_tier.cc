#include "tier/device/device_tier.h"

#include <absl/strings/str_cat.h>

#include "core/status.h"

namespace spillway::tier {
namespace {

// Going back to the caller's current device afterwards would wake that one, if it is another.
absl::Status on_another_thread(absl::FunctionRef<absl::Status()> work) {
  absl::Status status;
  SPILLWAY_ASSIGN_OR_RETURN(std::thread thread,
                            try_start_thread("spillway-open", [&] { status = work(); }));
  thread.join();
  return status;
}

}  // namespace

absl::StatusOr<Card> open_card(int index) {
  Card card{index};
  SPILLWAY_RETURN_IF_ERROR(on_another_thread([&] {
    SPILLWAY_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, open_device(index));
    SPILLWAY_ASSIGN_OR_RETURN(const DeviceMemory memory, device->memory());
    card.bytes = memory.total_bytes;
    card.device = std::move(device);
    return absl::OkStatus();
  }));
  return card;
}

absl::Status DeviceTier::hand_in(Download download, DeviceStream stream,
                                 std::shared_ptr<const void> owner, Stalls& stalls) {
  const Original& tensor = *download.region.tensor;
  absl::Status status;
  if (!owner) {
    absl::StatusOr<ReplicaPtr> staged = replicas.stage(download.region, stalls);
    if (absl::IsResourceExhausted(staged.status())) return staged.status();
    SPILLWAY_RETURN_IF_ERROR(replicas.fail(tensor, staged.status()));
    Replica& replica = *(download.replica = *std::move(staged));
    const auto last_tenant = replicas.await_arrival(replica, /*overwritten=*/true, stalls);
    for (const EventPtr& event : *last_tenant)
      status.Update(device.wait(stream, *event, Reason::kBlockBeforeHandIn));
    const std::byte* const values = std::exchange(download.values, replica.data);
    if (status.ok())
      status = device.copy(stream, Direction::kWithin, replica.data, values, download.region.bytes);
  }
  const absl::StatusOr<EventPtr> ready = status.ok() ? device.record(stream) : status;
  if (!ready.ok()) {
    if (download.replica) replicas.end_download(*download.replica);
    return replicas.fail(tensor, ready.status());
  }
  download.ready = {*ready};
  downloader.enqueue(std::move(download), std::move(owner));
  // This is what holds back a backward pass that is launched far ahead of the device.
  downloader.return_loans(replicas.loan_bytes(), 1, stalls);
  return absl::OkStatus();
}

uint64_t DeviceTier::make_way(uint64_t coming_bytes) {
  const auto [freed_bytes, enough] = replicas.make_way(coming_bytes);
  Stalls unseen;
  return freed_bytes + (enough ? 0 : downloader.return_loans(0, 0, unseen));
}

void DeviceTier::await_transfers(Stalls& stalls) {
  downloader.await_all(stalls);
  downloader.return_loans(0, 0, stalls);
  uploader.await_copies(stalls);
}

void DeviceTier::report(Stats& stats) const {
  replicas.report(stats);
  stats.device_name = device.name();
  for (const Role role : kRoles) {
    Traffic& traffic = stats.device.traffic_by_role[role];
    stats.uploaded_bytes += traffic.bytes_in = uploader.uploaded_bytes(role);
    stats.downloaded_bytes += traffic.bytes_out = downloader.downloaded_bytes(role);
    stats.host.traffic_by_role[role].bytes_in += traffic.bytes_out;
    stats.host.traffic_by_role[role].bytes_out += traffic.bytes_in;
  }
}

absl::Status OptionalDevice::open(int index, std::optional<Bytes> budget) {
  if (card_.device && card_.index != index) {
    return absl::FailedPreconditionError(absl::StrCat(
        "this store already uses device ", card_.index, "; make another one for device ", index));
  }
  if (owned_) return absl::OkStatus();
  Settings settings = store_.settings();
  settings.config.device_budget = budget;
  if (!card_.device) {
    SPILLWAY_ASSIGN_OR_RETURN(Card card, open_card(index));
    SPILLWAY_RETURN_IF_ERROR(on_another_thread([&] {
      card.device->adopt_thread();
      SPILLWAY_ASSIGN_OR_RETURN(staging_,
                                store_.attach(card.device, Downloader::workers_for(settings)));
      return absl::OkStatus();
    }));
    card_ = std::move(card);
  }
  auto tier = std::make_unique<DeviceTier>(store_, health_, settings, card_);
  SPILLWAY_RETURN_IF_ERROR(tier->uploader.start());
  SPILLWAY_RETURN_IF_ERROR(tier->downloader.start(staging_));
  owned_ = std::move(tier);
  tier_ = owned_.get();
  return absl::OkStatus();
}

absl::StatusOr<DeviceTier*> OptionalDevice::require() const {
  SPILLWAY_RETURN_IF_ERROR(health_.status());
  if (DeviceTier* const tier = tier_) return tier;
  return absl::FailedPreconditionError("this store has no device; call use_device first");
}

}  // namespace spillway::tier
