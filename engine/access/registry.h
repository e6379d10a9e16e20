// A store's tensors and optimizer states, by their ids.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "engine/access/tensor_access.h"
#include "spillway/engine.h"

namespace spillway::engine {

// Safe from several threads.
class Registry {
 public:
  explicit Registry(const Health& health) : health_(health) {}

  TensorId add(TensorAccessPtr tensor);
  StateId add(StateAccessPtr state);
  // Each gives the engine's error if it has one.
  absl::StatusOr<TensorAccessPtr> find(TensorId id) const;
  absl::StatusOr<TensorAccessPtr> find_gradient(TensorId id) const;
  absl::StatusOr<StateAccessPtr> find(StateId id) const;
  // An unknown id is ignored.
  void remove(TensorId id);
  void remove(StateId id);
  void clear();

 private:
  const Health& health_;
  mutable Mutex mutex_;
  uint64_t last_state_id_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<TensorId, TensorAccessPtr> tensors_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<StateId, StateAccessPtr> states_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway::engine
