#include "tier/device/replicas.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "core/status.h"
#include "core/stopwatch.h"

namespace spillway::tier {
namespace {

using enum Replica::State;

// The share of the budget that gradients may take on their way down. It is what holds back a
// backward pass that is launched far ahead of the device.
constexpr uint64_t kDownloadShare = 8;

}  // namespace

Replicas::Replicas(Device& device, const Settings& settings, uint64_t card_bytes, Health& health)
    : device_(device),
      patience_(settings.lease_patience),
      health_(health),
      arena_(device),
      budget_(settings.config, card_bytes) {}

Replicas::~Replicas() {
  const MutexLock lock(mutex_);
  evict_all();
}

absl::Status Replicas::claim(std::span<const Region> regions, Claim& claimed, Stalls& stalls) {
  const MutexLock lock(mutex_);
  uint64_t needed_bytes = 0;
  for (auto region = regions.begin(); region != regions.end(); ++region) {
    const Region::Key key = region->key();
    if (std::ranges::find(regions.begin(), region, key, &Region::key) != region) continue;
    const uint64_t bytes = DeviceArena::block_bytes(region->bytes);
    needed_bytes += bytes;
    if (listed_.contains(key)) ++hits_[region->tensor->role];
    if (!region->tensor->is_gradient() && users_.try_emplace(key, bytes).second)
      users_bytes_ += bytes;
  }
  // Where no step says so, others have settled once every tensor has been used about twice.
  if (!budget_.settled() && ++claims_since_pressure_ > 2 * users_.size()) {
    SPILLWAY_RETURN_IF_ERROR(settle_budget());
  }

  const auto attempt = [&](bool one_slab) ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
    claimed.resize(regions.size());
    absl::Cleanup undo = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      for (const ReplicaPtr& replica : std::exchange(claimed, {})) {
        if (replica) unpin(*replica);
      }
    };
    // Those that are there come first, so that they are not evicted for the others.
    for (const bool making : {false, true}) {
      for (size_t i = 0; i < regions.size(); ++i) {
        if (claimed[i]) continue;
        if (const auto found = listed_.find(regions[i].key()); found != listed_.end()) {
          pin(*(claimed[i] = found->second));
        } else if (making) {
          SPILLWAY_ASSIGN_OR_RETURN(claimed[i], make(regions[i], 0, one_slab));
          if (!claimed[i]) return false;
          list(claimed[i]);
        }
      }
    }
    std::move(undo).Cancel();
    return true;
  };
  SPILLWAY_RETURN_IF_ERROR(persist(needed_bytes, attempt, stalls));
  for (const ReplicaPtr& replica : claimed) note_user(*replica);
  ++claimers_[std::this_thread::get_id()];
  return absl::OkStatus();
}

bool Replicas::claim_resident(std::span<const Region> regions, Claim& claimed) {
  const MutexLock lock(mutex_);
  if (!budget_.settled() || !all_fit_in(budget_.bytes())) return false;
  uint64_t needed_bytes = 0;
  for (const Region& region : regions) {
    const auto found = listed_.find(region.key());
    const Replica* const replica = found == listed_.end() ? nullptr : found->second.get();
    if (replica == nullptr || !replica->has_user || replica->state != kCurrent ||
        !replica->block.pending.empty()) {
      break;
    }
    needed_bytes += replica->block.bytes;
    claimed.push_back(found->second);
  }
  // A new record goes the long way, on which the budget hears of it.
  if (claimed.size() < regions.size() || needed_bytes > most_needed_bytes_) {
    claimed.clear();
    return false;
  }
  for (const ReplicaPtr& replica : claimed) {
    pin(*replica);
    ++hits_[replica->region.tensor->role];
  }
  ++claimers_[std::this_thread::get_id()];
  return true;
}

void Replicas::note_user(Replica& replica) {
  if (replica.listed && !replica.has_user && users_.contains(replica.region.key())) {
    replica.has_user = true;
    ++listed_users_;
  }
}

absl::StatusOr<ReplicaPtr> Replicas::stage(const Region& region, Stalls& stalls) {
  const MutexLock lock(mutex_);
  while (download_bytes_ > budget_.bytes() / kDownloadShare)
    changed_.wait(mutex_, stalls.device_seconds);
  ReplicaPtr staged;
  const auto attempt = [&](bool one_slab) ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
    SPILLWAY_ASSIGN_OR_RETURN(staged, make(region, 0, one_slab));
    return staged != nullptr;
  };
  SPILLWAY_RETURN_IF_ERROR(persist(DeviceArena::block_bytes(region.bytes), attempt, stalls));
  ++transfers_;
  download_bytes_ += staged->block.bytes;
  return staged;
}

ReplicaPtr Replicas::hold(const std::shared_ptr<Original>& tensor, std::vector<EventPtr>& pending) {
  const MutexLock lock(mutex_);
  budget_.note_demand(DeviceArena::block_bytes(tensor->bytes()));
  // An error here comes again to the lease that needs the tensor.
  ReplicaPtr replica = make(Region::whole(tensor), 0, false).value_or(nullptr);
  if (!replica) return nullptr;
  replica->state = kCurrent;
  pending = replica->block.pending;
  list(replica);
  return replica;
}

void Replicas::end_hold(Replica& replica) {
  const MutexLock lock(mutex_);
  unpin(replica);
  changed_.notify_all();
}

// Tries ever harder: by evicting, by waiting for transfers, by joining the slabs into one, and by
// waiting for other threads' leases.
absl::Status Replicas::persist(uint64_t needed_bytes, Attempt attempt, Stalls& stalls) {
  budget_.note_demand(needed_bytes);
  most_needed_bytes_ = std::max(most_needed_bytes_, needed_bytes);
  ++pressing_;
  const absl::Cleanup done = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { --pressing_; };
  const auto deadline = std::chrono::steady_clock::now() + patience_;
  for (bool joined = false;;) {
    if (budget_.fixed() && needed_bytes > budget_.bytes()) return budget_.refusal(needed_bytes, 0);
    SPILLWAY_ASSIGN_OR_RETURN(const bool placed, attempt(joined));
    if (placed) {
      largest_placed_bytes_ = std::max(largest_placed_bytes_, needed_bytes);
      return absl::OkStatus();
    }
    if (transfers_ > 0) {
      changed_.wait(mutex_, stalls.device_seconds);
      continue;
    }
    SPILLWAY_RETURN_IF_ERROR(observe());
    if (!std::exchange(joined, true)) {
      const bool one_already = arena_.slabs() == 1 && arena_.reserved_bytes() >= needed_bytes;
      evict_all();
      if (!one_already) arena_.shrink_to(0);
      continue;
    }
    const Stopwatch waited;
    const bool others_lease = claimers_.size() > claimers_.count(std::this_thread::get_id());
    if (!others_lease || !changed_.wait_until(mutex_, deadline)) break;
    stalls.device_seconds += waited.seconds();
    joined = false;
  }
  evict_all();
  uint64_t held_bytes = 0;
  for (const Role role : kRoles) held_bytes += block_bytes_[role];
  return budget_.refusal(needed_bytes, held_bytes);
}

// A pinned replica, or null. It evicts only what is further away than `spared_distance`, where zero
// spares nothing.
absl::StatusOr<ReplicaPtr> Replicas::make(const Region& region, Tick spared_distance,
                                          bool one_slab) {
  const uint64_t bytes = DeviceArena::block_bytes(region.bytes);
  std::optional<DeviceBlock> block = arena_.take(bytes);
  if (!block) {
    SPILLWAY_ASSIGN_OR_RETURN(const bool grown, grow(bytes, one_slab));
    if (grown) block = arena_.take(bytes);
  }
  for (; !block; block = arena_.take(bytes)) {
    Replica* const victim = unpinned_.furthest(now_);
    if (victim == nullptr ||
        (spared_distance > 0 && distance(victim->next_use, now_) <= spared_distance)) {
      return nullptr;
    }
    unlist(*victim);
  }
  // The block may lack the event of its last use.
  if (absl::Status error = health_.final_error(); !error.ok()) {
    arena_.give_back(*std::move(block));
    return error;
  }
  block_bytes_[region.tensor->role] += bytes;
  return std::make_shared<Replica>(Replica{.region = region,
                                           .data = block->data,
                                           .block = *std::move(block),
                                           .kept = kept_.contains(region.tensor->id),
                                           .pins = 1});
}

void Replicas::release(std::span<const ReplicaPtr> replicas, std::thread::id claimer,
                       DeviceStream stream, const EventPtr& last_use) {
  const MutexLock lock(mutex_);
  if (--claimers_[claimer] == 0) claimers_.erase(claimer);
  const bool unrecorded = !last_use && device_.is_lasting(stream);
  if (unrecorded) after_unrecorded_ = nullptr;
  for (const ReplicaPtr& replica : replicas) {
    replica->used_unrecorded |= unrecorded;
    if (last_use) {
      auto& uses = replica->last_use_by_stream;
      const auto same = std::ranges::find(uses, stream.handle, [](auto& use) { return use.first; });
      (same == uses.end() ? uses.emplace_back() : *same) = {stream.handle, last_use};
    }
    unpin(*replica);
  }
  changed_.notify_all();
}

std::optional<std::vector<EventPtr>> Replicas::await_arrival(Replica& replica, bool overwritten,
                                                             Stalls& stalls) {
  const MutexLock lock(mutex_);
  double seconds = 0;
  while (replica.state == kUploading) changed_.wait(mutex_, seconds);
  const double disk_seconds = std::min(seconds, replica.upload_disk_seconds);
  stalls.disk_seconds += disk_seconds;
  stalls.device_seconds += seconds - disk_seconds;
  if (replica.state == kWanted) {
    if (!overwritten) return std::nullopt;
    replica.state = kCurrent;
  }
  return replica.block.pending;
}

std::optional<std::vector<EventPtr>> Replicas::begin_upload(Replica& replica) {
  const MutexLock lock(mutex_);
  if (replica.state != kWanted) return std::nullopt;
  replica.state = kUploading;
  pin(replica);
  ++transfers_;
  return replica.block.pending;
}

void Replicas::note_last_copy(Replica& replica, EventPtr copied, const Stalls& stalls) {
  const MutexLock lock(mutex_);
  replica.state = kArriving;
  replica.block.pending = {std::move(copied)};
  replica.upload_disk_seconds = stalls.disk_seconds;
  changed_.notify_all();
}

void Replicas::end_upload(Replica& replica, bool arrived) {
  const MutexLock lock(mutex_);
  replica.state = arrived ? kCurrent : kWanted;
  if (arrived) replica.block.pending.clear();
  if (arrived && !replica.prefetched) demand_bytes_ += replica.region.bytes;
  --transfers_;
  unpin(replica);
  changed_.notify_all();
}

void Replicas::begin_download(Replica& replica) {
  const MutexLock lock(mutex_);
  pin(replica);
  ++transfers_;
  download_bytes_ += replica.block.bytes;
}

void Replicas::end_download(Replica& replica) {
  const MutexLock lock(mutex_);
  replica.block.pending.clear();
  --transfers_;
  download_bytes_ -= replica.block.bytes;
  unpin(replica);
  changed_.notify_all();
}

Replicas::Prefetched Replicas::prefetch(const Region& region, Tick now, Tick due, bool may_evict) {
  const MutexLock lock(mutex_);
  now_ = now;
  if (const auto found = listed_.find(region.key()); found != listed_.end()) {
    Replica& replica = *found->second;
    // It may be ahead twice, and the earlier use counts.
    if (replica.next_use <= now || replica.next_use > due) rank(replica, due);
    horizon_ = due;
    return {true};
  }
  if (!users_.contains(region.key())) return {true};
  if (pressing_ > 0) return {};
  // An error here comes again to the lease that needs the tensor.
  ReplicaPtr replica = make(region, may_evict ? due - now : kNever, false).value_or(nullptr);
  if (!replica) return {};
  horizon_ = replica->next_use = due;
  replica->prefetched = true;
  list(replica);
  unpin(*replica);
  return {true, std::move(replica)};
}

Outlook Replicas::take_outlook(const std::optional<Region::Key>& used, Tick now, Tick next_use) {
  const MutexLock lock(mutex_);
  if (used) rank(*used, now, next_use);
  const uint64_t budget_bytes = budget_.bytes();
  return {std::exchange(disturbed_, false), all_fit_in(budget_bytes),
          listed_users_ == users_.size(), budget_bytes};
}

void Replicas::expect(const Region::Key& region, Tick now, Tick next_use) {
  const MutexLock lock(mutex_);
  rank(region, now, next_use);
}

void Replicas::rank(const Region::Key& region, Tick now, Tick next_use) {
  now_ = now;
  if (const auto found = listed_.find(region); found != listed_.end()) {
    rank(*found->second, next_use);
  }
}

Tick Replicas::next_use(const Replica& replica) const {
  const MutexLock lock(mutex_);
  return replica.next_use;
}

bool Replicas::holds(const Region::Key& region) const {
  const MutexLock lock(mutex_);
  return listed_.contains(region);
}

bool Replicas::all_fit() const {
  const MutexLock lock(mutex_);
  return all_fit_in(budget_.bytes());
}

bool Replicas::all_fit_in(uint64_t budget_bytes) const {
  return users_bytes_ <= budget_bytes - budget_bytes / kDownloadShare;
}

void Replicas::invalidate_tiles(const Original& tensor) {
  invalidate(tensor.id, Region::Key(tensor.id, 0, tensor.bytes()));
}

void Replicas::invalidate(TensorId tensor, std::optional<Region::Key> spared) {
  const MutexLock lock(mutex_);
  std::vector<ReplicaPtr> stale = replicas_of(tensor);
  std::erase_if(stale, [&](const ReplicaPtr& replica) { return replica->region.key() == spared; });
  for (const ReplicaPtr& replica : stale) unlist(*replica);
  for (const ReplicaPtr& replica : stale) {
    while (replica->state == kUploading || replica->state == kArriving) changed_.wait(mutex_);
  }
}

void Replicas::forget(TensorId tensor) {
  const MutexLock lock(mutex_);
  kept_.erase(tensor);
  for (auto user = users_.lower_bound({tensor, 0, 0});
       user != users_.end() && std::get<0>(user->first) == tensor; user = users_.erase(user)) {
    users_bytes_ -= user->second;
  }
  for (const ReplicaPtr& replica : replicas_of(tensor)) unlist(*replica);
}

std::vector<ReplicaPtr> Replicas::replicas_of(TensorId tensor) const {
  std::vector<ReplicaPtr> found;
  for (auto at = listed_.lower_bound({tensor, 0, 0});
       at != listed_.end() && std::get<0>(at->first) == tensor; ++at) {
    found.push_back(at->second);
  }
  return found;
}

void Replicas::list(const ReplicaPtr& replica) {
  replica->listed = true;
  listed_.emplace(replica->region.key(), replica);
  note_user(*replica);
}

void Replicas::rank(Replica& replica, Tick next_use) {
  if (replica.pins == 0) order_of(replica).erase(replica);
  replica.next_use = next_use;
  if (replica.pins == 0) order_of(replica).insert(replica);
}

void Replicas::pin(Replica& replica) {
  if (replica.pins++ == 0) order_of(replica).erase(replica);
}

// Gradients change behind their replicas' backs, so those last only as long as they are pinned.
void Replicas::unpin(Replica& replica) {
  if (--replica.pins > 0) return;
  if (!replica.listed) return drop(replica);
  order_of(replica).insert(replica);
  if (replica.region.tensor->is_gradient()) unlist(replica);
}

void Replicas::unlist(Replica& replica) {
  const ReplicaPtr keep = std::move(listed_.extract(replica.region.key()).mapped());
  replica.listed = false;
  if (std::exchange(replica.has_user, false)) --listed_users_;
  if (replica.next_use > now_ && replica.next_use <= horizon_) disturbed_ = true;
  if (replica.pins > 0) return;
  order_of(replica).erase(replica);
  drop(replica);
}

void Replicas::evict_all() {
  for (const auto* order : {&unpinned_, &last_resort_}) {
    while (Replica* const replica = order->furthest(now_)) unlist(*replica);
  }
}

void Replicas::drop(Replica& replica) {
  replica.state = kGone;
  block_bytes_[replica.region.tensor->role] -= replica.block.bytes;
  for (auto& [stream, event] : std::exchange(replica.last_use_by_stream, {})) {
    replica.block.pending.push_back(std::move(event));
  }
  if (replica.used_unrecorded && !after_unrecorded_) {
    absl::StatusOr<EventPtr> recorded = device_.record({});
    health_.fail(describe_failure(*replica.region.tensor, recorded.status())).IgnoreError();
    after_unrecorded_ = recorded.value_or(nullptr);
  }
  if (replica.used_unrecorded && after_unrecorded_)
    replica.block.pending.push_back(after_unrecorded_);
  arena_.give_back(std::exchange(replica.block, {}));
}

}  // namespace spillway::tier
