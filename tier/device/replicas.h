// Which tensors have a copy on the device, and which copies make room for which.
#pragma once

#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_map.h>

#include <thread>

#include "core/config/settings.h"
#include "core/health.h"
#include "tier/device/device_arena.h"
#include "tier/device/device_budget.h"
#include "tier/device/region.h"
#include "tier/host/eviction_order.h"

namespace spillway::tier {

// A tensor or a tile on the device. Whatever is written there is downloaded at once, so a replica
// that is not pinned can be dropped at no cost. The mutex of Replicas guards all that is not const.
struct Replica {
  enum class State {
    kWanted,     // it has its block, and no upload has begun
    kUploading,  // an upload holds a pin
    kArriving,   // the last copy is on the stream, and is the block's pending work
    kCurrent,
    kGone,
  };

  const Region region;
  std::byte* const data;

  DeviceBlock block;
  State state = State::kWanted;
  bool listed = false;    // later leases find it; if not, it goes with its last pin
  bool has_user = false;  // it is listed, and its region has been claimed
  bool prefetched = false;
  bool kept = false;  // it leaves only when everything must
  int pins = 0;
  Tick next_use = kNever;
  absl::InlinedVector<std::pair<void*, EventPtr>, 1> last_use_by_stream;
  bool used_unrecorded = false;  // on the lasting stream, where the event is recorded when it goes
  double upload_disk_seconds = 0;
};
using ReplicaPtr = std::shared_ptr<Replica>;

// What the schedule needs to know of the device at each use.
struct Outlook {
  bool disturbed = false;  // something that was prefetched has been dropped since the last one
  bool all_fit = false;
  bool all_listed = false;  // so there is nothing to prefetch
  uint64_t budget_bytes = 0;
};

// Safe from several threads.
class Replicas {
 public:
  Replicas(Device& device, const Settings& settings, uint64_t card_bytes, Health& health);
  ~Replicas();

  // Makes an error of the device final, and returns it with the tensor and the budget named. It
  // passes OK through.
  absl::Status fail(const Original& tensor, const absl::Status& status);

  using Claim = absl::InlinedVector<ReplicaPtr, 3>;
  // Pins a replica of each region for a lease of this thread, all or nothing.
  absl::Status claim(std::span<const Region> regions, Claim& claimed, Stalls& stalls);
  // The same if they are all current, and none will have to make room for another. Otherwise it
  // does nothing and returns false.
  bool claim_resident(std::span<const Region> regions, Claim& claimed);
  // Ends a claim. `last_use` is the point on `stream` after which the lease's work is done. Null
  // on a lasting stream stands for any later point, and on another for no work at all.
  void release(std::span<const ReplicaPtr> replicas, std::thread::id claimer, DeviceStream stream,
               const EventPtr& last_use);
  absl::Status check_fits(std::span<const uint64_t> tensor_bytes);
  // The work that a new user of the block waits for, or nothing if it is still kWanted. Waits while
  // an upload is under way. With `overwritten`, a kWanted replica counts as current from now on.
  std::optional<std::vector<EventPtr>> await_arrival(Replica& replica, bool overwritten,
                                                     Stalls& stalls);

  // The block's pending work, or nothing if it is not kWanted. Call `end_upload` afterwards.
  std::optional<std::vector<EventPtr>> begin_upload(Replica& replica);
  void note_last_copy(Replica& replica, EventPtr copied, const Stalls& stalls);
  void end_upload(Replica& replica, bool arrived);

  // Room for values on their way down, pinned as by `begin_download`. Waits while much is under
  // way.
  absl::StatusOr<ReplicaPtr> stage(const Region& region, Stalls& stalls);
  void begin_download(Replica& replica);
  void end_download(Replica& replica);

  // Room for a tensor whose values arrive on the device from elsewhere, or null if there is none
  // now. It counts as current, and stays pinned until `end_hold`. Its writer waits for `pending`.
  ReplicaPtr hold(const std::shared_ptr<Original>& tensor, std::vector<EventPtr>& pending);
  void end_hold(Replica& replica);

  struct Prefetched {
    bool has_room = false;
    ReplicaPtr to_upload;
  };
  // Takes free room, or with `may_evict` that of replicas that are needed later than `due`.
  Prefetched prefetch(const Region& region, Tick now, Tick due, bool may_evict);
  // With `used`, it first does what `expect` does.
  Outlook take_outlook(const std::optional<Region::Key>& used, Tick now, Tick next_use);
  void expect(const Region::Key& region, Tick now, Tick next_use);
  Tick next_use(const Replica& replica) const;
  bool holds(const Region::Key& region) const;
  // Whether there is room for every region that has been used on the device.
  bool all_fit() const;

  // Before the host's copy changes. Unlists the replicas of a tensor but for `spared`, and waits
  // for uploads that are reading it.
  void invalidate(TensorId tensor, std::optional<Region::Key> spared = std::nullopt);
  // The same for what was written on the device, where the whole tensor is current.
  void invalidate_tiles(const Original& tensor);
  void forget(TensorId tensor);

  // The rest is in replicas_budget.cc.
  absl::Status keep(const Original& tensor);
  void let_go(TensorId tensor);
  // Whether that budget would hold the largest lease so far, beside what is kept.
  absl::Status check_budget(uint64_t bytes) const;
  // Slabs that are leased now go at the next `settle`.
  void set_budget(uint64_t bytes);

  // Others have reached their peak, or are short of memory. See DeviceBudget.
  absl::Status settle();
  void give_way();
  // Returns the bytes that it freed, and whether others now have room for what is coming.
  std::pair<uint64_t, bool> make_way(uint64_t coming_bytes);
  uint64_t budget_bytes() const;
  bool has_fixed_budget() const;
  uint64_t loan_bytes() const;
  void report(Stats& stats) const;
  TierReport memory_report();
  // The most that one lease or gradient has needed, since the last call.
  uint64_t take_demand();

 private:
  using Attempt = absl::FunctionRef<absl::StatusOr<bool>(bool one_slab)>;

  absl::Status persist(uint64_t needed_bytes, Attempt attempt, Stalls& stalls)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<ReplicaPtr> make(const Region& region, Tick spared_distance, bool one_slab)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<bool> grow(uint64_t needed_bytes, bool whole)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status observe() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status settle_budget() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void shrink_to(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool vacate_slab() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void drain_to(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t least_bytes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void mark_kept(TensorId tensor, bool kept) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  EvictionOrder<Replica>& order_of(const Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return replica.kept ? last_resort_ : unpinned_;
  }
  bool all_fit_in(uint64_t budget_bytes) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void rank(const Region::Key& region, Tick now, Tick next_use)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void note_user(Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void rank(Replica& replica, Tick next_use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void pin(Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void unpin(Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void list(const ReplicaPtr& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<ReplicaPtr> replicas_of(TensorId tensor) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void unlist(Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void evict_all() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status describe_failure(const Original& tensor, const absl::Status& status) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void drop(Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Device& device_;
  const std::chrono::milliseconds patience_;
  Health& health_;
  mutable Mutex mutex_{LockLevel::kReplicas};
  CondVar changed_;

  DeviceArena arena_ ABSL_GUARDED_BY(mutex_);
  DeviceBudget budget_ ABSL_GUARDED_BY(mutex_);
  absl::btree_map<Region::Key, ReplicaPtr> listed_ ABSL_GUARDED_BY(mutex_);
  EvictionOrder<Replica> unpinned_ ABSL_GUARDED_BY(mutex_);
  EvictionOrder<Replica> last_resort_ ABSL_GUARDED_BY(mutex_);            // unpinned and kept
  absl::flat_hash_map<TensorId, uint64_t> kept_ ABSL_GUARDED_BY(mutex_);  // with their sizes
  PerRole<uint64_t> block_bytes_ ABSL_GUARDED_BY(mutex_);
  PerRole<uint64_t> hits_ ABSL_GUARDED_BY(mutex_);

  // Every region that has been claimed, but for those of gradients, with its size.
  absl::btree_map<Region::Key, uint64_t> users_ ABSL_GUARDED_BY(mutex_);
  size_t listed_users_ ABSL_GUARDED_BY(mutex_) = 0;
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

  // Null unless it comes after every use that was not recorded.
  EventPtr after_unrecorded_ ABSL_GUARDED_BY(mutex_);

  Tick now_ ABSL_GUARDED_BY(mutex_) = 0;
  Tick horizon_ ABSL_GUARDED_BY(mutex_) = 0;  // the latest use that has been prefetched for
  bool disturbed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace spillway::tier
