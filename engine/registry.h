// A store's tensors and optimizer states, by their ids. Safe from several threads.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "engine/tensor.h"
#include "spillway/engine.h"

namespace spillway::engine {

class Registry {
 public:
  TensorId add(const TensorSpec& spec, TensorId weights, NamePtr name, BufferPtr values);
  // Gives the state its seed.
  StateId add(std::shared_ptr<State> state);
  // No state that is added later gets this seed.
  void retire_seed(uint64_t seed);

  absl::StatusOr<std::shared_ptr<Tensor>> find(TensorId id) const;
  absl::StatusOr<std::shared_ptr<State>> find(StateId id) const;
  // They return what they removed, or null.
  std::shared_ptr<Tensor> remove(TensorId id);
  std::shared_ptr<State> remove(StateId id);

 private:
  mutable Mutex mutex_;
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t states_added_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<TensorId, std::shared_ptr<Tensor>> tensors_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<StateId, std::shared_ptr<State>> states_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway::engine
