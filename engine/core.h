// The parts behind a Store or an Engine, and the tensors that they know by id.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "core/threads.h"
#include "engine/stall_log.h"
#include "engine/tensor.h"
#include "spillway/engine.h"

namespace spillway::engine {

// Safe from several threads.
class Core {
 public:
  static absl::StatusOr<std::shared_ptr<Core>> create(const Settings& settings,
                                                      const tier::Seams& seams = {});
  explicit Core(std::unique_ptr<tier::TensorStore> tensor_store);

  bool forked() const { return fork_watch_.in_child(); }
  // Why no call can succeed any more, if so. `add` and `find` check it.
  absl::Status health() const;

  // A gradient names its `weights`.
  absl::StatusOr<TensorId> add(const TensorSpec& spec, TensorId weights = TensorId::kNone);
  StateId add(std::shared_ptr<State> state);
  absl::StatusOr<std::shared_ptr<Tensor>> find(TensorId id) const;
  absl::StatusOr<std::shared_ptr<State>> find(StateId id) const;
  // They return what they removed, or null.
  std::shared_ptr<Tensor> remove(TensorId id);
  std::shared_ptr<State> remove(StateId id);

  // Keeps room for the copy that a lease makes of bf16 weights of this size before it writes them.
  void announce_copy(uint64_t bytes);

  // These charge their waits to the tensor, and name it in errors.
  absl::Status await_updates(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  absl::Status sweep(const Tensor& tensor, const Streams& streams, Segment range, Visit visit);
  void charge(const Tensor& tensor, const Stalls& stall);
  // The tensor's values, in a sweep that does not count as a use.
  Stream stream_of(Tensor& tensor, Access access) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

  // In order of dependence, since they are destroyed in reverse.
  const std::unique_ptr<tier::TensorStore> store;
  Prefetcher prefetcher;
  Pipeline pipeline;
  StallLog stall_log;
  Mutex step_mutex;
  std::atomic<uint64_t> steps = 0;
  std::atomic<uint64_t> skipped_steps = 0;

 private:
  const ForkWatch fork_watch_;
  mutable Mutex mutex_;
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t copy_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<TensorId, std::shared_ptr<Tensor>> tensors_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<StateId, std::shared_ptr<State>> states_ ABSL_GUARDED_BY(mutex_);
};

// The elements of `range`, or an error if they are not all in the tensor.
absl::StatusOr<Segment> check_range(const Tensor& tensor, uint64_t offset_elements,
                                    uint64_t elements);

}  // namespace spillway::engine
