// Makes what the optimizer keeps beside weights: their masters and their moments.
#pragma once

#include "engine/core.h"

namespace spillway::engine {

absl::Status check_trainable(const Tensor& weights);
// Gives weights the room for their fp32 masters, unless their dtype cannot be trained.
absl::Status make_trainable(Core& core, Tensor& weights);
// Weights of at least that many elements, made trainable.
absl::StatusOr<std::shared_ptr<Tensor>> find_trainable(Core& core, TensorId id, uint64_t elements);

// A state also keeps room for its gradient.
absl::StatusOr<StateId> add_state(Core& core, TensorId weights, uint64_t elements, bool amsgrad);
void remove_state(Core& core, StateId state);
// Gives it the maxima of amsgrad, as zeros.
void make_v_max(Core& core, State& state);

// The elements that those arrays hold of a state that has `elements`. Without an offset they have
// to be whole.
absl::StatusOr<Segment> range_of_arrays(const std::string& name, uint64_t elements,
                                        const StateSummary& summary,
                                        std::span<const std::span<const std::byte>> arrays,
                                        std::optional<uint64_t> offset_elements);
absl::Status no_such_array(const std::string& name, size_t array, uint64_t offset_bytes,
                           size_t bytes);

}  // namespace spillway::engine
