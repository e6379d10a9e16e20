// Which tensors have a copy on the device, and which copies make room for which.
#pragma once

#include <absl/container/btree_set.h>
#include <absl/container/flat_hash_map.h>

#include <thread>

#include "engine/tensor.h"
#include "tier/device_arena.h"
#include "tier/device_budget.h"
#include "tier/eviction_order.h"

namespace spillway::engine {

// A whole tensor on the device. Whatever is written there is downloaded at once, so a replica that
// is not pinned can be dropped at no cost. The mutex of Replicas guards all that is not const.
struct Replica {
  enum class State {
    kWanted,     // it has its block, and no upload has begun
    kUploading,  // an upload holds a pin
    kArriving,   // the last copy is on the stream, and is the block's pending work
    kCurrent,
    kGone,
  };

  const std::shared_ptr<Tensor> tensor;
  std::byte* const data;

  tier::DeviceBlock block;
  State state = State::kWanted;
  bool listed = false;  // later leases find it; if not, it goes with its last pin
  bool prefetched = false;
  bool kept = false;  // it leaves only when everything must
  int pins = 0;
  Tick next_use = tier::kNever;
  absl::InlinedVector<std::pair<void*, tier::EventPtr>, 1> last_use_by_stream;
  double upload_disk_seconds = 0;
};
using ReplicaPtr = std::shared_ptr<Replica>;

// Safe from several threads. Its mutex is taken after a tensor's and the prefetcher's.
class Replicas {
 public:
  Replicas(tier::Device& device, const Settings& settings, uint64_t card_bytes);
  ~Replicas();

  // Pins a replica of each tensor for a lease of this thread, all or nothing.
  absl::StatusOr<std::vector<ReplicaPtr>> claim(std::span<const std::shared_ptr<Tensor>> tensors,
                                                Stalls& stalls);
  // Ends such a claim. `last_use` is the point on `stream` after which the lease's work is done.
  void release(std::span<const ReplicaPtr> replicas, std::thread::id claimer, DeviceStream stream,
               const tier::EventPtr& last_use);
  absl::Status check_fits(std::span<const uint64_t> tensor_bytes);
  // The work that a new user of the block waits for, or nothing if it is still kWanted. Waits while
  // an upload is under way. With `overwritten`, a kWanted replica counts as current from now on.
  std::optional<std::vector<tier::EventPtr>> await_arrival(Replica& replica, bool overwritten,
                                                           Stalls& stalls);

  // The block's pending work, or nothing if it is not kWanted. Call `end_upload` afterwards.
  std::optional<std::vector<tier::EventPtr>> begin_upload(Replica& replica);
  void note_last_copy(Replica& replica, tier::EventPtr copied, const Stalls& stalls);
  void end_upload(Replica& replica, bool arrived);

  // Room for values on their way down, pinned as by `begin_download`. Waits while much is under
  // way.
  absl::StatusOr<ReplicaPtr> stage(const std::shared_ptr<Tensor>& tensor, Stalls& stalls);
  void begin_download(Replica& replica);
  void end_download(Replica& replica);

  struct Prefetched {
    bool has_room = false;
    ReplicaPtr to_upload;
  };
  // Takes free room, or with `may_evict` that of replicas that are needed later than `due`.
  Prefetched prefetch(const std::shared_ptr<Tensor>& tensor, Tick now, Tick due, bool may_evict);
  // Whether something that was prefetched has been dropped since the last call.
  bool take_disturbance();
  void expect(TensorId tensor, Tick now, Tick next_use);
  Tick next_use(const Replica& replica) const;
  bool holds(TensorId tensor) const;
  // Whether there is room for every tensor that has been used on the device.
  bool all_fit() const;

  // Before the host's copy changes. Waits for an upload that is reading it.
  void invalidate(TensorId tensor);
  void forget(TensorId tensor);

  absl::Status keep(const Tensor& tensor);
  void let_go(TensorId tensor);
  // Whether that budget would hold the largest lease so far, beside what is kept.
  absl::Status check_budget(uint64_t bytes) const;
  // Slabs that are leased now go at the next `settle`.
  void set_budget(uint64_t bytes);

  // Others have reached their peak, or are short of memory. See tier::DeviceBudget.
  absl::Status settle();
  void give_way();
  uint64_t budget_bytes() const;
  std::string describe_budget() const;
  void report(Stats& stats) const;
  TierReport memory_report();
  // The most that one lease or gradient has needed, since the last call.
  uint64_t take_demand();

 private:
  using Attempt = absl::FunctionRef<absl::StatusOr<bool>(bool one_slab)>;

  absl::Status persist(uint64_t needed_bytes, Attempt attempt, Stalls& stalls)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<ReplicaPtr> make(const std::shared_ptr<Tensor>& tensor, Tick spared_distance,
                                  bool one_slab) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<bool> grow(uint64_t needed_bytes, bool whole)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status observe() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status settle_budget() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void shrink_to(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void drain_to(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t least_bytes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void mark_kept(TensorId tensor, bool kept) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  tier::EvictionOrder<Replica>& order_of(const Replica& replica)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return replica.kept ? last_resort_ : unpinned_;
  }
  void rank(Replica& replica, Tick next_use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void pin(Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void unpin(Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void unlist(Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void drop(Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void wait(double& seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  tier::Device& device_;
  const std::chrono::milliseconds patience_;
  mutable Mutex mutex_;
  CondVar changed_;

  tier::DeviceArena arena_ ABSL_GUARDED_BY(mutex_);
  tier::DeviceBudget budget_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<TensorId, ReplicaPtr> listed_ ABSL_GUARDED_BY(mutex_);
  tier::EvictionOrder<Replica> unpinned_ ABSL_GUARDED_BY(mutex_);
  tier::EvictionOrder<Replica> last_resort_ ABSL_GUARDED_BY(mutex_);      // unpinned and kept
  absl::flat_hash_map<TensorId, uint64_t> kept_ ABSL_GUARDED_BY(mutex_);  // with their sizes
  PerRole<uint64_t> block_bytes_ ABSL_GUARDED_BY(mutex_);
  PerRole<uint64_t> hits_ ABSL_GUARDED_BY(mutex_);

  // Every tensor but gradients that has been claimed, with its size.
  absl::flat_hash_map<TensorId, uint64_t> users_ ABSL_GUARDED_BY(mutex_);
  uint64_t users_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t demand_bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // uploaded with no prefetch
  uint64_t most_needed_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t largest_placed_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t claims_since_pressure_ ABSL_GUARDED_BY(mutex_) = 0;

  // Transfers end by themselves, and leases when their threads like.
  uint64_t transfers_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t download_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<std::thread::id, uint64_t, std::hash<std::thread::id>> claimers_
      ABSL_GUARDED_BY(mutex_);
  // While above zero, no prefetch begins.
  int pressing_ ABSL_GUARDED_BY(mutex_) = 0;

  Tick now_ ABSL_GUARDED_BY(mutex_) = 0;
  Tick horizon_ ABSL_GUARDED_BY(mutex_) = 0;  // the latest use that has been prefetched for
  bool disturbed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace spillway::engine
