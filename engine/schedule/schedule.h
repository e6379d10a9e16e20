// Keeps the record of uses, and turns what it predicts into eviction ranks and fetches: from the
// disk, up to the device, and from other ranks.
#pragma once

#include <absl/container/btree_map.h>
#include <absl/container/node_hash_map.h>

#include <deque>

#include "core/stopwatch.h"
#include "engine/schedule/depth_tuner.h"
#include "engine/schedule/routing.h"
#include "engine/schedule/use_order.h"
#include "engine/tensors/tensor.h"
#include "tier/device/device_tier.h"

namespace spillway::engine {

// Bookkeeping grows with the number of chunks. Beyond this, a size is taken for a mistake.
inline constexpr uint64_t kMaxChunksPerTensor = uint64_t{1} << 26;

inline constexpr UseOrder::Symbol kGradientBit = kMaxChunksPerTensor;
inline constexpr UseOrder::Symbol kTileBit = 2 * kGradientBit;
inline constexpr UseOrder::Symbol kSymbolsPerTensor = 2 * kTileBit;

// That of a part is greater by the part's number.
inline UseOrder::Symbol symbol_of(UseKey key) {
  return static_cast<uint64_t>(key.tensor) * kSymbolsPerTensor + (key.gradient ? kGradientBit : 0);
}

// A tensor whose values have to be gathered from other ranks for each use. It has the schedule
// forget it before it is destroyed.
class Gatherable {
 public:
  virtual ~Gatherable() = default;
  // Starts to gather those elements. Returns what keeps them, or null if there is no room now.
  virtual std::shared_ptr<void> gather_ahead(Segment elements, Tier tier) = 0;
};

struct Use {
  struct Gather {
    Gatherable* tensor = nullptr;
    Segment elements;
    Tier tier = Tier::kHost;
    uint64_t bytes = 0;
  };

  // The host's bytes that the use needs. The buffer is null if that is not known yet.
  tier::Extent extent;
  TensorPtr on_device;  // null for a use on the host
  Gather gather;        // if ranks share the tensor, and then `extent` is this rank's part
  // The bytes are not pinned yet, so they rank as needed now until the caller's scan passes them.
  bool scan_follows = false;
  std::shared_ptr<void> copy;  // what keeps the values that were gathered for it
};

// Safe from several threads.
class Schedule {
 public:
  Schedule(tier::TensorStore& store, const tier::OptionalDevice& device);

  struct Next {
    Tick use = tier::kNever;  // after the present block, if there is one
    Tick rank = use;          // for the bytes on the host, which a block needs again before that
  };

  // Records a use, fetches ahead of it, and returns when the same is next needed.
  Next use(UseKey key, const Use& use);
  // Gives the extent of a use that was recorded without one. Returns the same as that call.
  Next describe_last_use(UseKey key, const Use& use);
  // The same for a use that is not recorded, of part of a tensor that has so many bytes.
  Next next_without_record(uint64_t bytes) const;
  // For a lease of a gradient. It is recorded only within a step of the caller's own, and is
  // otherwise taken for a user who is having a look.
  void use_gradient(UseKey key, const tier::Extent& extent);
  // See Engine::begin_own_step. They nest.
  void begin_own_step() { ++own_steps_; }
  void end_own_step() { --own_steps_; }
  // See Store::set_routed.
  void route(TensorId tensor, uint64_t part_bytes, uint64_t parts);
  // Ends the present block, and may begin another. See Store::begin_block.
  void set_in_block(bool in_block);
  // What the present block keeps of gathered values.
  uint64_t held_copy_bytes() const { return held_copy_bytes_; }
  void forget(TensorId tensor);
  // Lets go of what has been gathered ahead or for the present block, and says whether there was
  // any.
  bool drop_gathered();
  // Starts to upload a region if it has been on the device before and there is room. Returns
  // whether it has its place there.
  bool upload_soon(const tier::Region& region, const BufferPtr& values);
  // When the host will next need a tensor that is about to be uploaded for a use at `due`.
  Tick host_next_use(const tier::Original& tensor, Tick due) const;

  // A phase is the time between two steps. A step starts its updates between these two calls, so
  // that no old weights are fetched. An optimizer is known by its first weights.
  void end_phase(TensorId optimizer);
  // `first_reads` is what the step's updates start with. It will be read ahead when the phase that
  // led to this step next comes to its end, since the drive has nothing else to do then.
  void begin_phase(std::span<const tier::Extent> first_reads);

  // After the store's thresholds or its budget have changed.
  void update_depths();
  // After each step, with all the time that callers have waited for reads.
  void adapt_depth(double waited_seconds);

  Tick now() const { return store_.now(); }
  // How long it is from one step of an optimizer to its next.
  Tick cycle() const { return cycle_; }
  // For what only updates use.
  Tick next_step() const { return now() + cycle(); }
  // kNever for what has not been used yet.
  Tick next_use(UseKey key) const;
  // When what was used last is next needed. What is made beside it is likely needed then too.
  Tick latest_next_use() const;
  Tick first_use(TensorId tensor) const;

 private:
  // What the last use of a tensor, or of a part of one, was like.
  struct Known {
    // The buffer is null once it is gone.
    tier::Extent extent() const { return {buffer.lock(), offset_bytes, bytes}; }
    // The tensor is null unless the use was on the device.
    tier::Region region() const { return {on_device.lock(), offset_bytes, bytes}; }

    std::weak_ptr<tier::Buffer> buffer;
    uint64_t offset_bytes = 0;
    uint64_t bytes = 0;
    std::weak_ptr<Tensor> on_device;
    Use::Gather gather;
    Tick next_use = tier::kNever;
    // Every use so far replaced all of its bytes, so fetching them would be wasted.
    bool only_overwritten = true;
    // The present block has used it. It then also keeps what was gathered for it.
    bool held = false;
    std::shared_ptr<void> copy;
    // Of a gradient: how often the caller's own step has used it in this phase, and in the last.
    uint32_t own_uses = 0;
    uint32_t usual_own_uses = 0;
  };
  struct Gathered {
    TensorId tensor = TensorId::kNone;
    std::shared_ptr<void> copy;
  };

  struct Routed {
    Routing routing;
    std::weak_ptr<tier::Buffer> buffer;
    bool on_device = false;
  };

  // Nothing unless the use is within one part of a routed tensor.
  std::optional<Next> use_routed(UseKey key, const Use& use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Next use_known(UseOrder::Symbol symbol, const Use& use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void end_visits() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  UseOrder::Symbol symbol_for(UseKey key, const Use& use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void forget_between(UseOrder::Symbol begin, UseOrder::Symbol end)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void record(UseOrder::Symbol symbol, const Use& use, Known& known)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool block_has_room(uint64_t bytes, Tier tier) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void release_held() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  static bool is_held_on_host(const Known& known);
  Tick host_rank(const Known& known) const;
  static void describe(Known& known, const Use& use);
  void rank_on_host(const Known& known, bool scan_follows = false) const;
  // This also tells the device when a use that was there comes again.
  tier::Outlook take_outlook(const Use& use, Tick next_use) const;
  void clear_windows() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void fetch_ahead(const tier::Outlook& outlook) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Null unless the use with that many others before it is worth fetching for.
  Known* upcoming(size_t ahead) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  // Each of these is a ReadAhead::Fetch, and runs under the mutex.
  std::optional<uint64_t> read(const tier::Outlook& outlook,
                               size_t ahead) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  std::optional<uint64_t> read_for_step(size_t ahead) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  std::optional<uint64_t> upload(const tier::Outlook& outlook,
                                 size_t ahead) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  std::optional<uint64_t> gather(size_t ahead) ABSL_NO_THREAD_SAFETY_ANALYSIS;

  tier::TensorStore& store_;
  const tier::OptionalDevice& device_;
  const Stopwatch age_;
  std::atomic<Tick> cycle_ = 1;
  std::atomic<int> own_steps_ = 0;

  mutable Mutex mutex_{LockLevel::kSchedule};
  std::optional<Bytes> device_depth_ ABSL_GUARDED_BY(mutex_);
  DepthTuner tuner_ ABSL_GUARDED_BY(mutex_);
  UseOrder order_ ABSL_GUARDED_BY(mutex_);
  absl::btree_map<UseOrder::Symbol, Known> known_ ABSL_GUARDED_BY(mutex_);
  // Parts on the host are known by the chunk in which they start. Tiles on the device and gathered
  // parts may be smaller than a chunk, so they are numbered as they come, by where they start.
  absl::flat_hash_map<TensorId, absl::flat_hash_map<uint64_t, uint64_t>> tiles_
      ABSL_GUARDED_BY(mutex_);
  absl::node_hash_map<TensorId, Routed> routed_ ABSL_GUARDED_BY(mutex_);
  std::vector<TensorId> visited_ ABSL_GUARDED_BY(mutex_);  // those with a visit under way
  Tick latest_next_use_ ABSL_GUARDED_BY(mutex_) = 0;
  // By the optimizer whose step comes before.
  absl::btree_map<uint64_t, std::vector<Known>> first_reads_ ABSL_GUARDED_BY(mutex_);
  std::optional<uint64_t> previous_optimizer_ ABSL_GUARDED_BY(mutex_);

  bool in_block_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<UseOrder::Symbol> held_ ABSL_GUARDED_BY(mutex_);
  uint64_t held_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<uint64_t> held_copy_bytes_ = 0;

  // Each window starts at the next use.
  ReadAhead reads_ ABSL_GUARDED_BY(mutex_);
  ReadAhead uploads_ ABSL_GUARDED_BY(mutex_);
  ReadAhead gathers_ ABSL_GUARDED_BY(mutex_);
  std::deque<Gathered> gathered_ ABSL_GUARDED_BY(mutex_);  // one for each item of `gathers_`
  bool has_gathered_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace spillway::engine
