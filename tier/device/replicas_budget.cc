// The part of Replicas that decides how much of the card it holds, and changes that.

#include <absl/strings/str_cat.h>

#include <algorithm>

#include "core/sizes.h"
#include "core/status.h"
#include "core/telemetry/usage_by_name.h"
#include "tier/device/replicas.h"

namespace spillway::tier {

absl::StatusOr<bool> Replicas::grow(uint64_t needed_bytes, bool whole) {
  const auto slab_bytes = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return budget_.slab_bytes(needed_bytes, arena_.reserved_bytes(), users_bytes_, whole);
  };
  if (slab_bytes() == 0) return false;
  SPILLWAY_RETURN_IF_ERROR(observe());
  // A driver does not hand out every byte that it calls free.
  for (uint64_t bytes = slab_bytes(); bytes >= needed_bytes;) {
    absl::Status status = arena_.add_slab(bytes);
    if (status.ok()) return true;
    if (!absl::IsResourceExhausted(status)) return status;
    if (bytes == needed_bytes) break;
    bytes = std::max(needed_bytes, DeviceArena::block_bytes(bytes / 2));
  }
  return false;
}

absl::Status Replicas::observe() {
  SPILLWAY_ASSIGN_OR_RETURN(const DeviceMemory card, device_.memory());
  budget_.observe(card, arena_.reserved_bytes());
  return absl::OkStatus();
}

absl::Status Replicas::check_fits(std::span<const uint64_t> tensor_bytes) {
  uint64_t needed_bytes = 0;
  for (const uint64_t bytes : tensor_bytes) needed_bytes += DeviceArena::block_bytes(bytes);
  const MutexLock lock(mutex_);
  if (needed_bytes > budget_.ceiling_bytes()) SPILLWAY_RETURN_IF_ERROR(observe());
  return needed_bytes <= budget_.ceiling_bytes() ? absl::OkStatus()
                                                 : budget_.refusal(needed_bytes, 0);
}

uint64_t Replicas::least_bytes() const {
  uint64_t bytes = largest_placed_bytes_;
  for (const auto& [tensor, kept_bytes] : kept_) bytes += kept_bytes;
  return bytes;
}

absl::Status Replicas::keep(const Original& tensor) {
  const MutexLock lock(mutex_);
  if (kept_.contains(tensor.id)) return absl::OkStatus();
  const uint64_t bytes = DeviceArena::block_bytes(tensor.bytes());
  if (least_bytes() + bytes > budget_.ceiling_bytes()) {
    return annotate(budget_.refusal(least_bytes() + bytes, 0), "with the largest lease");
  }
  kept_.emplace(tensor.id, bytes);
  mark_kept(tensor.id, true);
  return absl::OkStatus();
}

void Replicas::let_go(TensorId tensor) {
  const MutexLock lock(mutex_);
  kept_.erase(tensor);
  mark_kept(tensor, false);
}

void Replicas::mark_kept(TensorId tensor, bool kept) {
  for (const ReplicaPtr& replica : replicas_of(tensor)) {
    pin(*replica);
    replica->kept = kept;
    unpin(*replica);
  }
}

absl::Status Replicas::check_budget(uint64_t bytes) const {
  const MutexLock lock(mutex_);
  if (bytes >= least_bytes()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("a device budget of ", format_bytes(bytes),
                   " is too small for what has been leased at once; set device_budget to ",
                   format_at_least(least_bytes()), " or more"));
}

void Replicas::set_budget(uint64_t bytes) {
  const MutexLock lock(mutex_);
  budget_.fix(bytes);
  drain_to(bytes);
}

absl::Status Replicas::settle() {
  const MutexLock lock(mutex_);
  return settle_budget();
}

absl::Status Replicas::settle_budget() {
  if (budget_.fixed()) {
    drain_to(budget_.bytes());
    return absl::OkStatus();
  }
  SPILLWAY_RETURN_IF_ERROR(observe());
  budget_.settle();
  if (arena_.reserved_bytes() > budget_.ceiling_bytes()) shrink_to(budget_.bytes());
  return absl::OkStatus();
}

void Replicas::give_way() {
  const MutexLock lock(mutex_);
  if (budget_.fixed()) return;
  observe().IgnoreError();
  budget_.unsettle();
  claims_since_pressure_ = 0;
  drain_to(budget_.floor_bytes());
}

std::pair<uint64_t, bool> Replicas::make_way(uint64_t coming_bytes) {
  const MutexLock lock(mutex_);
  if (!observe().ok()) return {0, true};  // the allocation is told
  const uint64_t before = arena_.reserved_bytes();
  drain_to(budget_.make_way(coming_bytes, before));
  const uint64_t after = arena_.reserved_bytes();
  return {minus_or_zero(before, after),
          budget_.outside_bytes() + coming_bytes + after <= budget_.limit_bytes()};
}

// As `shrink_to`, but it waits for the transfers that are in the way.
void Replicas::drain_to(uint64_t bytes) {
  ++pressing_;
  while (arena_.reserved_bytes() > bytes) {
    shrink_to(bytes);
    if (arena_.reserved_bytes() <= bytes || transfers_ == 0) break;
    changed_.wait(mutex_);
  }
  --pressing_;
}

// Frees slabs in which nothing is pinned, until no more than `bytes` are reserved or none is left.
void Replicas::shrink_to(uint64_t bytes) {
  do {
    arena_.shrink_to(bytes);
  } while (arena_.reserved_bytes() > bytes && vacate_slab());
}

// Empties the slab whose replicas are missed least, if there is one that can be emptied.
bool Replicas::vacate_slab() {
  struct Tenants {
    bool kept = false;
    uint64_t bytes = 0;
    std::vector<Replica*> replicas;
  };
  absl::btree_map<uint64_t, Tenants> by_slab;
  for (const auto& [key, replica] : listed_) {
    if (replica->pins > 0) continue;
    Tenants& tenants = by_slab[arena_.slab_of(replica->block)];
    tenants.kept |= replica->kept;
    tenants.bytes += replica->block.bytes;
    tenants.replicas.push_back(replica.get());
  }
  const Tenants* best = nullptr;
  for (const auto& [slab, tenants] : by_slab) {
    if (tenants.bytes == arena_.used_bytes(slab) &&
        (best == nullptr ||
         std::pair(tenants.kept, tenants.bytes) < std::pair(best->kept, best->bytes))) {
      best = &tenants;
    }
  }
  if (best == nullptr) return false;
  for (Replica* replica : best->replicas) unlist(*replica);
  return true;
}

uint64_t Replicas::loan_bytes() const {
  const MutexLock lock(mutex_);
  return budget_.loan_bytes();
}

uint64_t Replicas::budget_bytes() const {
  const MutexLock lock(mutex_);
  return budget_.bytes();
}

bool Replicas::has_fixed_budget() const {
  const MutexLock lock(mutex_);
  return budget_.fixed();
}

absl::Status Replicas::fail(const Original& tensor, const absl::Status& status) {
  if (status.ok()) return status;
  const MutexLock lock(mutex_);
  return health_.fail(describe_failure(tensor, status));
}

absl::Status Replicas::describe_failure(const Original& tensor, const absl::Status& status) const {
  if (status.ok()) return status;
  return absl::InternalError(absl::StrCat(
      device_.name(), " has failed, as seen at ", tensor.name(), ": ", status.message(),
      ". Any earlier kernel may be the cause; ", budget_.describe()));
}

void Replicas::report(Stats& stats) const {
  const MutexLock lock(mutex_);
  stats.device = {std::max(budget_.bytes(), arena_.reserved_bytes()), arena_.reserved_bytes(),
                  arena_.peak_bytes(), block_bytes_};
  for (const Role role : kRoles) stats.device.traffic_by_role[role].hits = hits_[role];
  stats.demand_uploaded_bytes = demand_bytes_;
}

TierReport Replicas::memory_report() {
  Stats stats;
  report(stats);
  const MutexLock lock(mutex_);
  observe().IgnoreError();
  UsageByName usage;
  for (const auto& [key, replica] : listed_) {
    usage.add(replica->region.tensor->name(), replica->region.tensor->role, replica->block.bytes);
  }
  return {stats.device, budget_.fixed() ? 0 : budget_.limit_bytes(), budget_.outside_bytes(),
          usage.largest()};
}

uint64_t Replicas::take_demand() {
  const MutexLock lock(mutex_);
  return std::exchange(most_needed_bytes_, 0);
}

}  // namespace spillway::tier
