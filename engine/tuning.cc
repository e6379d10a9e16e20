// The part of Core that changes budgets and placement during a run.

#include "core/status.h"
#include "engine/access.h"
#include "engine/device_tier.h"

namespace spillway::engine {
namespace {

std::optional<uint64_t> count_of(const std::optional<Bytes>& bytes) {
  return bytes ? std::optional(bytes->count()) : std::nullopt;
}

// A larger host budget may be what lets the disk's shrink, and a smaller one may need it to grow.
absl::Status set_host_and_disk(tier::TensorStore& store, const Budgets& budgets,
                               const std::optional<Bytes>& old_disk) {
  const uint64_t old_host = store.limit().budget_bytes();
  const auto set_disk = [&] {
    return budgets.disk ? store.set_disk_budget(budgets.disk->count()) : absl::OkStatus();
  };
  const uint64_t host = budgets.host
                            ? minus_or_zero(budgets.host->count(), store.settings().exchange_bytes)
                            : old_host;
  if (host == old_host) return set_disk();

  const bool grows = host > old_host;
  if (!grows) SPILLWAY_RETURN_IF_ERROR(set_disk());
  absl::Status status = store.set_host_budget(host);
  if (!grows) {
    if (!status.ok()) store.set_disk_budget(count_of(old_disk)).IgnoreError();
  } else if (status.ok()) {
    status = set_disk();
    if (!status.ok()) store.set_host_budget(old_host).IgnoreError();
  }
  return status;
}

}  // namespace

Config Core::config() const {
  const MutexLock lock(tiers_mutex_);
  Config now = config_;
  now.thresholds = store->thresholds();
  return now;
}

absl::Status Core::set_budgets(const Budgets& budgets) {
  SPILLWAY_RETURN_IF_ERROR(health());
  const MutexLock lock(tiers_mutex_);
  Replicas* const replicas = owned_device_ && budgets.device ? &owned_device_->replicas : nullptr;
  if (replicas != nullptr)
    SPILLWAY_RETURN_IF_ERROR(replicas->check_budget(budgets.device->count()));
  SPILLWAY_RETURN_IF_ERROR(set_host_and_disk(*store, budgets, config_.disk_budget));
  if (replicas != nullptr) replicas->set_budget(budgets.device->count());

  if (budgets.device) config_.device_budget = budgets.device;
  if (budgets.host) config_.host_budget = budgets.host;
  if (budgets.disk) config_.disk_budget = budgets.disk;
  prefetcher.update_depths();
  return absl::OkStatus();
}

absl::Status Core::set_lowest_tier(Tensor& tensor, Tier tier) {
  if (tensor.is_gradient()) {
    return absl::InvalidArgumentError(
        "a gradient's bytes come and go; set thresholds.lowest_tier.gradient instead");
  }
  if (tensor.spread && tier == Tier::kDevice) {
    return absl::InvalidArgumentError("ranks share it, and gather it anew for each use");
  }
  const MutexLock lock(tensor.mutex);
  if (tier == Tier::kDevice) {
    SPILLWAY_ASSIGN_OR_RETURN(DeviceTier* const device, require_device());
    SPILLWAY_RETURN_IF_ERROR(device->replicas.keep(tensor));
  }
  SPILLWAY_RETURN_IF_ERROR(store->set_kept(*tensor.values, tier == Tier::kHost));
  if (tier == Tier::kHost) {
    absl::Status status = store->limit().check_budget(store->limit().budget_bytes());
    if (status.ok()) {
      status = sweep(tensor, {stream_of(tensor, Access::kRead)}, {0, tensor.elements},
                     [](const Piece& /*piece*/) {});
    }
    if (!status.ok()) {
      store->set_kept(*tensor.values, false).IgnoreError();
      return status;
    }
  }
  if (DeviceTier* const device = device_; device != nullptr && tier != Tier::kDevice) {
    device->replicas.let_go(tensor.id);
  }
  return absl::OkStatus();
}

}  // namespace spillway::engine
