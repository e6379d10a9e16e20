#include "engine/replicas.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include <algorithm>

#include "core/holders.h"
#include "core/sizes.h"
#include "core/status.h"
#include "core/stopwatch.h"

namespace spillway::engine {
namespace {

using enum Replica::State;
using tier::DeviceArena;

// The share of the budget that gradients may take on their way down. It is what holds back a
// backward pass that is launched far ahead of the device.
constexpr uint64_t kDownloadShare = 8;

}  // namespace

Replicas::Replicas(tier::Device& device, const Settings& settings, uint64_t card_bytes)
    : device_(device),
      patience_(settings.lease_patience),
      arena_(device),
      budget_(settings.config, card_bytes) {}

Replicas::~Replicas() {
  const MutexLock lock(mutex_);
  shrink_to(0);
}

absl::StatusOr<std::vector<ReplicaPtr>> Replicas::claim(
    std::span<const std::shared_ptr<Tensor>> tensors, Stalls& stalls) {
  const MutexLock lock(mutex_);
  uint64_t needed_bytes = 0;
  for (auto tensor = tensors.begin(); tensor != tensors.end(); ++tensor) {
    if (std::find(tensors.begin(), tensor, *tensor) != tensor) continue;
    const uint64_t bytes = DeviceArena::block_bytes((*tensor)->bytes());
    needed_bytes += bytes;
    if (listed_.contains((*tensor)->id)) ++hits_[(*tensor)->role];
    if (!(*tensor)->is_gradient() && users_.emplace((*tensor)->id, bytes).second) {
      users_bytes_ += bytes;
    }
  }
  // Where no step says so, others have settled once every tensor has been used about twice.
  if (!budget_.settled() && ++claims_since_pressure_ > 2 * users_.size()) {
    SPILLWAY_RETURN_IF_ERROR(settle_budget());
  }

  std::vector<ReplicaPtr> claimed(tensors.size());
  const auto attempt = [&](bool one_slab) ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
    absl::Cleanup undo = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      for (ReplicaPtr& replica : claimed) {
        if (replica) unpin(*std::exchange(replica, nullptr));
      }
    };
    // Those that are there come first, so that they are not evicted for the others.
    for (const bool making : {false, true}) {
      for (size_t i = 0; i < tensors.size(); ++i) {
        if (claimed[i]) continue;
        if (const auto found = listed_.find(tensors[i]->id); found != listed_.end()) {
          pin(*(claimed[i] = found->second));
        } else if (making) {
          SPILLWAY_ASSIGN_OR_RETURN(claimed[i], make(tensors[i], 0, one_slab));
          if (!claimed[i]) return false;
          claimed[i]->listed = true;
          listed_.emplace(tensors[i]->id, claimed[i]);
        }
      }
    }
    std::move(undo).Cancel();
    return true;
  };
  SPILLWAY_RETURN_IF_ERROR(persist(needed_bytes, attempt, stalls));
  ++claimers_[std::this_thread::get_id()];
  return claimed;
}

absl::StatusOr<ReplicaPtr> Replicas::stage(const std::shared_ptr<Tensor>& tensor, Stalls& stalls) {
  const MutexLock lock(mutex_);
  while (download_bytes_ > budget_.bytes() / kDownloadShare) wait(stalls.device_seconds);
  ReplicaPtr staged;
  const auto attempt = [&](bool one_slab) ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<bool> {
    SPILLWAY_ASSIGN_OR_RETURN(staged, make(tensor, 0, one_slab));
    return staged != nullptr;
  };
  SPILLWAY_RETURN_IF_ERROR(persist(DeviceArena::block_bytes(tensor->bytes()), attempt, stalls));
  ++transfers_;
  download_bytes_ += staged->block.bytes;
  return staged;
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
      wait(stalls.device_seconds);
      continue;
    }
    SPILLWAY_RETURN_IF_ERROR(observe());
    if (!std::exchange(joined, true)) {
      const bool one_already = arena_.slabs() == 1 && arena_.reserved_bytes() >= needed_bytes;
      shrink_to(one_already ? arena_.reserved_bytes() : 0);
      continue;
    }
    const Stopwatch waited;
    const bool others_lease = claimers_.size() > claimers_.count(std::this_thread::get_id());
    if (!others_lease || !changed_.wait_until(mutex_, deadline)) break;
    stalls.device_seconds += waited.seconds();
    joined = false;
  }
  shrink_to(arena_.reserved_bytes());
  uint64_t held_bytes = 0;
  for (const Role role : kRoles) held_bytes += block_bytes_[role];
  return budget_.refusal(needed_bytes, held_bytes);
}

// A pinned replica, or null. It evicts only what is further away than `spared_distance`, where zero
// spares nothing.
absl::StatusOr<ReplicaPtr> Replicas::make(const std::shared_ptr<Tensor>& tensor,
                                          Tick spared_distance, bool one_slab) {
  const uint64_t bytes = DeviceArena::block_bytes(tensor->bytes());
  std::optional<tier::DeviceBlock> block = arena_.take(bytes);
  if (!block) {
    SPILLWAY_ASSIGN_OR_RETURN(const bool grown, grow(bytes, one_slab));
    if (grown) block = arena_.take(bytes);
  }
  for (; !block; block = arena_.take(bytes)) {
    Replica* const victim = unpinned_.furthest(now_);
    if (victim == nullptr ||
        (spared_distance > 0 && tier::distance(victim->next_use, now_) <= spared_distance)) {
      return nullptr;
    }
    unlist(*victim);
  }
  block_bytes_[tensor->role] += bytes;
  return std::make_shared<Replica>(Replica{.tensor = tensor,
                                           .data = block->data,
                                           .block = *std::move(block),
                                           .kept = kept_.contains(tensor->id),
                                           .pins = 1});
}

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
  SPILLWAY_ASSIGN_OR_RETURN(const tier::DeviceMemory card, device_.memory());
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

void Replicas::release(std::span<const ReplicaPtr> replicas, std::thread::id claimer,
                       DeviceStream stream, const tier::EventPtr& last_use) {
  const MutexLock lock(mutex_);
  if (--claimers_[claimer] == 0) claimers_.erase(claimer);
  for (const ReplicaPtr& replica : replicas) {
    if (last_use) {
      auto& uses = replica->last_use_by_stream;
      const auto same = std::ranges::find(uses, stream.handle, [](auto& use) { return use.first; });
      (same == uses.end() ? uses.emplace_back() : *same) = {stream.handle, last_use};
    }
    unpin(*replica);
  }
  changed_.notify_all();
}

std::optional<std::vector<tier::EventPtr>> Replicas::await_arrival(Replica& replica,
                                                                   bool overwritten,
                                                                   Stalls& stalls) {
  const MutexLock lock(mutex_);
  double seconds = 0;
  while (replica.state == kUploading) wait(seconds);
  const double disk_seconds = std::min(seconds, replica.upload_disk_seconds);
  stalls.disk_seconds += disk_seconds;
  stalls.device_seconds += seconds - disk_seconds;
  if (replica.state == kWanted) {
    if (!overwritten) return std::nullopt;
    replica.state = kCurrent;
  }
  return replica.block.pending;
}

std::optional<std::vector<tier::EventPtr>> Replicas::begin_upload(Replica& replica) {
  const MutexLock lock(mutex_);
  if (replica.state != kWanted) return std::nullopt;
  replica.state = kUploading;
  pin(replica);
  ++transfers_;
  return replica.block.pending;
}

void Replicas::note_last_copy(Replica& replica, tier::EventPtr copied, const Stalls& stalls) {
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
  if (arrived && !replica.prefetched) demand_bytes_ += replica.tensor->bytes();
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

Replicas::Prefetched Replicas::prefetch(const std::shared_ptr<Tensor>& tensor, Tick now, Tick due,
                                        bool may_evict) {
  const MutexLock lock(mutex_);
  now_ = now;
  if (const auto found = listed_.find(tensor->id); found != listed_.end()) {
    Replica& replica = *found->second;
    // It may be ahead twice, and the earlier use counts.
    if (replica.next_use <= now || replica.next_use > due) rank(replica, due);
    horizon_ = due;
    return {true};
  }
  if (!users_.contains(tensor->id)) return {true};
  if (pressing_ > 0) return {};
  // An error here comes again to the lease that needs the tensor.
  ReplicaPtr replica = make(tensor, may_evict ? due - now : tier::kNever, false).value_or(nullptr);
  if (!replica) return {};
  horizon_ = replica->next_use = due;
  replica->listed = replica->prefetched = true;
  listed_.emplace(tensor->id, replica);
  unpin(*replica);
  return {true, std::move(replica)};
}

bool Replicas::take_disturbance() {
  const MutexLock lock(mutex_);
  return std::exchange(disturbed_, false);
}

void Replicas::expect(TensorId tensor, Tick now, Tick next_use) {
  const MutexLock lock(mutex_);
  now_ = now;
  if (const auto found = listed_.find(tensor); found != listed_.end()) {
    rank(*found->second, next_use);
  }
}

Tick Replicas::next_use(const Replica& replica) const {
  const MutexLock lock(mutex_);
  return replica.next_use;
}

bool Replicas::holds(TensorId tensor) const {
  const MutexLock lock(mutex_);
  return listed_.contains(tensor);
}

bool Replicas::all_fit() const {
  const MutexLock lock(mutex_);
  return users_bytes_ <= budget_.bytes() - budget_.bytes() / kDownloadShare;
}

void Replicas::invalidate(TensorId tensor) {
  const MutexLock lock(mutex_);
  const auto found = listed_.find(tensor);
  if (found == listed_.end()) return;
  const ReplicaPtr replica = found->second;
  unlist(*replica);
  while (replica->state == kUploading || replica->state == kArriving) changed_.wait(mutex_);
}

void Replicas::forget(TensorId tensor) {
  const MutexLock lock(mutex_);
  kept_.erase(tensor);
  if (const auto user = users_.extract(tensor)) users_bytes_ -= user.mapped();
  if (const auto found = listed_.find(tensor); found != listed_.end()) unlist(*found->second);
}

uint64_t Replicas::least_bytes() const {
  uint64_t bytes = largest_placed_bytes_;
  for (const auto& [tensor, kept_bytes] : kept_) bytes += kept_bytes;
  return bytes;
}

absl::Status Replicas::keep(const Tensor& tensor) {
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
  const auto found = listed_.find(tensor);
  if (found == listed_.end()) return;
  Replica& replica = *found->second;
  pin(replica);
  replica.kept = kept;
  unpin(replica);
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

// As `shrink_to`, but it waits for the transfers that are in the way.
void Replicas::drain_to(uint64_t bytes) {
  ++pressing_;
  while (arena_.reserved_bytes() > bytes) {
    shrink_to(bytes);
    if (transfers_ == 0) break;
    changed_.wait(mutex_);
  }
  --pressing_;
}

// Drops every replica that is not pinned, and frees empty slabs.
void Replicas::shrink_to(uint64_t bytes) {
  for (const auto* order : {&unpinned_, &last_resort_}) {
    while (Replica* const replica = order->furthest(now_)) unlist(*replica);
  }
  arena_.shrink_to(bytes);
}

uint64_t Replicas::budget_bytes() const {
  const MutexLock lock(mutex_);
  return budget_.bytes();
}

std::string Replicas::describe_budget() const {
  const MutexLock lock(mutex_);
  return budget_.describe();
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
  Holders holders;
  for (const auto& [id, replica] : listed_) {
    holders.add(replica->tensor->name(), replica->tensor->role, replica->block.bytes);
  }
  return {stats.device, budget_.fixed() ? 0 : budget_.limit_bytes(), budget_.outside_bytes(),
          holders.largest()};
}

uint64_t Replicas::take_demand() {
  const MutexLock lock(mutex_);
  return std::exchange(most_needed_bytes_, 0);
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
  if (replica.tensor->is_gradient()) unlist(replica);
}

void Replicas::unlist(Replica& replica) {
  const ReplicaPtr keep = std::move(listed_.extract(replica.tensor->id).mapped());
  replica.listed = false;
  if (replica.next_use > now_ && replica.next_use <= horizon_) disturbed_ = true;
  if (replica.pins > 0) return;
  order_of(replica).erase(replica);
  drop(replica);
}

void Replicas::drop(Replica& replica) {
  replica.state = kGone;
  block_bytes_[replica.tensor->role] -= replica.block.bytes;
  for (auto& [stream, event] : std::exchange(replica.last_use_by_stream, {})) {
    replica.block.pending.push_back(std::move(event));
  }
  arena_.give_back(std::exchange(replica.block, {}));
}

void Replicas::wait(double& seconds) {
  const Stopwatch waited;
  changed_.wait(mutex_);
  seconds += waited.seconds();
}

}  // namespace spillway::engine
