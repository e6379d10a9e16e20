// Turns the predicted order of use into the store's eviction hints and prefetches.
#pragma once

#include <deque>

#include "core/mutex.h"
#include "engine/use_order.h"
#include "spillway/store.h"
#include "tier/tensor_store.h"

namespace spillway::engine {

// Gradients come and go, so they are known by the weights that they belong to.
struct Subject {
  TensorId tensor;
  bool gradient = false;
};

// Safe from several threads.
class Prefetcher {
 public:
  explicit Prefetcher(tier::TensorStore& store);

  // Notes a use of the whole of `buffer`, reads ahead of it, and returns when it is next needed.
  Tick use(Subject subject, const std::shared_ptr<tier::Buffer>& buffer, Access access);
  void end_phase(TensorId optimizer);
  void forget(TensorId tensor);
  void set_depth(uint64_t bytes);

  Tick now() const;
  Tick cycle() const;
  uint64_t depth_bytes() const;
  // kNever for what has not been used yet.
  Tick next_use(Subject subject) const;
  Tick first_use(TensorId tensor) const;

 private:
  struct Known {
    std::weak_ptr<tier::Buffer> buffer;
    Tick next_use = tier::kNever;
    // Every use so far replaced all of its bytes, so reading them ahead would be wasted.
    bool only_overwritten = true;
  };

  void read_ahead() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  tier::TensorStore& store_;
  mutable Mutex mutex_;  // taken before the store's
  UseOrder order_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<UseOrder::Symbol, Known> known_ ABSL_GUARDED_BY(mutex_);
  uint64_t depth_bytes_ ABSL_GUARDED_BY(mutex_);
  // The size of each upcoming use that has been asked for, and their sum.
  std::deque<uint64_t> window_ ABSL_GUARDED_BY(mutex_);
  uint64_t window_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace spillway::engine
