// Decides whether a step is taken, and hands its updates to the pipeline.
#pragma once

#include "engine/core.h"

namespace spillway::engine {

absl::Status scale_gradients(Core& core, std::span<const Parameter> parameters, double factor);
absl::StatusOr<Clipping> clip_grad_norm(Core& core, std::span<const Parameter> parameters,
                                        double max_norm);
absl::StatusOr<bool> step(Core& core, std::span<const ParameterGroup> groups);

// Gives weights the room for their fp32 masters, unless their dtype cannot be trained.
absl::Status make_trainable(Core& core, Tensor& weights);
// Work that is put off would not show in memory that a lease holds.
absl::Status check_unleased(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
absl::StatusOr<std::shared_ptr<Tensor>> find_gradient(const Core& core, TensorId id);
// Gives it the maxima of amsgrad, as zeros.
void make_v_max(Core& core, State& state);

}  // namespace spillway::engine
