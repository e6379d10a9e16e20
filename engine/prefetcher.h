// Turns the predicted order of use into eviction hints and prefetches, for the host and the device.
#pragma once

#include <absl/container/btree_map.h>

#include <deque>

#include "core/mutex.h"
#include "core/stopwatch.h"
#include "engine/depth_tuner.h"
#include "engine/use_order.h"
#include "spillway/store.h"
#include "tier/tensor_store.h"

namespace spillway::engine {

struct DeviceTier;
struct Outlook;
struct Region;
class Tensor;

// Bookkeeping grows with the number of chunks. Beyond this, a size is taken for a mistake.
inline constexpr uint64_t kMaxChunksPerTensor = uint64_t{1} << 26;

// Gradients come and go, so they are known by the weights that they belong to.
struct Subject {
  TensorId tensor;
  bool gradient = false;
};

struct Use {
  std::shared_ptr<tier::Buffer> buffer;  // null if it is not known yet
  Access access = Access::kRead;
  std::shared_ptr<Tensor> on_device;  // null for a use on the host
  // A part is followed by itself. On the host it is known by the chunk in which it starts.
  uint64_t offset_bytes = 0;
  uint64_t bytes = Range::kToEnd;
  // The bytes are not pinned yet, so they rank as needed now until the caller's sweep passes them.
  bool sweep_follows = false;
};

// Safe from several threads.
class Prefetcher {
 public:
  explicit Prefetcher(tier::TensorStore& store);
  void attach(DeviceTier& device);

  // Notes a use, fetches ahead of it, and returns when it is next needed.
  Tick use(Subject subject, const Use& use);
  // Gives the buffer of a use that was noted without one. Returns the same.
  Tick describe_last_use(Subject subject, const Use& use);
  // Updates are handed over between these two, so that no old weights are fetched.
  void end_phase(TensorId optimizer);
  // `first_reads` is what that step's updates start with. It is read ahead as the phase that led to
  // the step next comes to its end, when the drive has nothing else to do.
  void begin_phase(std::span<const tier::Extent> first_reads);
  void forget(TensorId tensor);
  // After the store's thresholds or its budget have changed.
  void update_depths();
  // After each step, with all the time that callers have waited for reads.
  void adapt_depth(double waited_seconds);

  Tick now() const;
  Tick cycle() const;
  // For what only updates use.
  Tick next_step() const;
  uint64_t depth_bytes() const;
  // kNever for what has not been used yet.
  Tick next_use(Subject subject) const;
  Tick next_use(const Region& tile) const;
  // When what was used last is next needed. What is made beside it is likely needed then too.
  Tick latest_next_use() const;
  Tick first_use(TensorId tensor) const;

 private:
  struct Known {
    // With a null buffer once that is gone.
    tier::Extent extent() const { return {buffer.lock(), offset_bytes, bytes}; }

    // With a null tensor unless its last use was on the device.
    Region region() const;

    std::weak_ptr<tier::Buffer> buffer;
    uint64_t offset_bytes = 0;
    uint64_t bytes = 0;
    std::weak_ptr<Tensor> on_device;
    Tick next_use = tier::kNever;
    // Every use so far replaced all of its bytes, so fetching them would be wasted.
    bool only_overwritten = true;
  };

  // The upcoming uses that one leg has dealt with, and the bytes that it asked for.
  struct Window {
    void push(uint64_t size) { bytes += sizes.emplace_back(size); }
    void pop();

    std::deque<uint64_t> sizes;
    uint64_t bytes = 0;
    size_t of_step = 0;  // how many of the next step's first reads it has asked for too
  };

  UseOrder::Symbol symbol_for(Subject subject, const Use& use)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void describe(Known& known, const Use& use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void forget_between(UseOrder::Symbol begin, UseOrder::Symbol end)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void tell_host(const Known& known) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void tell_host(const Known& known, const Use& use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // It also tells the device when a use that was there comes again.
  Outlook take_outlook(const Use& use, Tick next_use) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void fetch_ahead(const Outlook& outlook) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void read_ahead(const Outlook& outlook) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void read_ahead_for_step() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void upload_ahead(const Outlook& outlook) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Known* worth_fetching(UseOrder::Symbol symbol) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  tier::TensorStore& store_;
  std::atomic<uint64_t> depth_bytes_ = 0;
  mutable Mutex mutex_;  // taken before the store's, the replicas' and the uploader's
  DeviceTier* device_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::optional<Bytes> device_depth_ ABSL_GUARDED_BY(mutex_);
  const Stopwatch age_;
  DepthTuner tuner_ ABSL_GUARDED_BY(mutex_);
  UseOrder order_ ABSL_GUARDED_BY(mutex_);
  absl::btree_map<UseOrder::Symbol, Known> known_ ABSL_GUARDED_BY(mutex_);
  // Tiles on the device may be smaller than a chunk, so those of a tensor are numbered as they
  // come. This has the number for each offset in bytes.
  absl::flat_hash_map<TensorId, absl::flat_hash_map<uint64_t, uint64_t>> tiles_
      ABSL_GUARDED_BY(mutex_);
  Tick latest_next_use_ ABSL_GUARDED_BY(mutex_) = 0;
  // By the optimizer whose step comes before.
  absl::btree_map<uint64_t, std::vector<Known>> first_reads_ ABSL_GUARDED_BY(mutex_);
  std::optional<uint64_t> previous_optimizer_ ABSL_GUARDED_BY(mutex_);
  Window reads_ ABSL_GUARDED_BY(mutex_);
  Window uploads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway::engine
