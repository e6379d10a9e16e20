#include "engine/schedule/tier_budgets.h"

#include "core/status.h"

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

Config TierBudgets::config() const {
  const MutexLock lock(mutex_);
  Config now = config_;
  now.thresholds = store_.thresholds();
  return now;
}

absl::Status TierBudgets::use_device(int index) {
  const MutexLock lock(mutex_);
  return device_.open(index, config_.device_budget);
}

absl::Status TierBudgets::set_budgets(const Budgets& budgets) {
  const MutexLock lock(mutex_);
  tier::DeviceTier* const device = budgets.device ? device_.get() : nullptr;
  if (device != nullptr)
    SPILLWAY_RETURN_IF_ERROR(device->replicas.check_budget(budgets.device->count()));
  SPILLWAY_RETURN_IF_ERROR(set_host_and_disk(store_, budgets, config_.disk_budget));
  if (device != nullptr) device->replicas.set_budget(budgets.device->count());

  if (budgets.device) config_.device_budget = budgets.device;
  if (budgets.host) config_.host_budget = budgets.host;
  if (budgets.disk) config_.disk_budget = budgets.disk;
  schedule_.update_depths();
  return absl::OkStatus();
}

}  // namespace spillway::engine
