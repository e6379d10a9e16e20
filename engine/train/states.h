// Makes optimizer states, and moves their arrays to and from the caller's memory.
#pragma once

#include "engine/schedule/host_copies.h"
#include "engine/tensors/state.h"

namespace spillway::engine {

using StateArrays = std::span<const std::span<const std::byte>>;

// The elements of the whole parameter that those arrays hold. Without an offset they have to hold
// all of them.
absl::StatusOr<Segment> range_of_arrays(const State& state, const StateSummary& summary,
                                        StateArrays arrays,
                                        std::optional<uint64_t> offset_elements);

// Safe from several threads, as far as the states are.
class States {
 public:
  States(tier::TensorStore& store, const Schedule& schedule, const HostCopies& copies,
         Health& health)
      : store_(store), schedule_(schedule), copies_(copies), health_(health) {}

  // A state of zeros for that many of the weights. It also keeps room for their gradient.
  StatePtr make(const Tensor& weights, uint64_t elements, const RuleOptions& options);
  // Gives it buffers for the first so many arrays, if it lacks them. No value changes.
  void allocate(State& state, size_t array_count);
  // Call it before the first so many arrays are replaced. It starts any other array afresh.
  void reset(State& state, size_t array_count);
  // No state that is made later gets this seed.
  void set_seed(State& state, uint64_t seed);
  Operand operand_of(const State& state, size_t array, Access access) const;

  // Waits for its updates, and folds its log as far as those elements go. Its arrays are then
  // current there.
  absl::Status make_current(const State& state, Segment elements = {0, Range::kToEnd}) const;
  // These two do that first.
  absl::Status read(const State& state, size_t array, uint64_t offset_bytes,
                    std::span<std::byte> bytes) const;
  // The arrays are of the summary's format, and hold those elements. A failure half way is final.
  absl::Status write(State& state, const StateSummary& summary, StateArrays arrays, Segment range);

 private:
  tier::TensorStore& store_;
  const Schedule& schedule_;
  const HostCopies& copies_;
  Health& health_;
  Mutex mutex_;
  uint64_t next_seed_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace spillway::engine
