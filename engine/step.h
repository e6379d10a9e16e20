// Decides whether a step is taken, and hands its updates to the pipeline.
#pragma once

#include "engine/core.h"

namespace spillway::engine {

// Gives the sum of all ranks' numbers, or the first of their errors.
using AddUp = absl::FunctionRef<absl::StatusOr<double>(const absl::StatusOr<double>&)>;
inline absl::StatusOr<double> alone(const absl::StatusOr<double>& own) { return own; }

absl::Status scale_gradients(Core& core, std::span<const Parameter> parameters, double factor);
// These call `add_up` once, before they change anything.
absl::StatusOr<Clipping> clip_grad_norm(Core& core, std::span<const Parameter> parameters,
                                        double max_norm, AddUp add_up);
absl::StatusOr<bool> step(Core& core, std::span<const ParameterGroup> groups, AddUp add_up);

// An optimizer is known by its first weights.
TensorId optimizer_of(std::span<const ParameterGroup> groups);

absl::Status check_trainable(const Tensor& weights);
// Whether that many bytes are all of a gradient of `elements`.
absl::Status check_whole(const Tensor& gradient, uint64_t elements, size_t bytes);
// Gives weights the room for their fp32 masters, unless their dtype cannot be trained.
absl::Status make_trainable(Core& core, Tensor& weights);
// Work that is put off would not show in memory that a lease holds.
absl::Status check_unleased(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
absl::StatusOr<std::shared_ptr<Tensor>> find_gradient(const Core& core, TensorId id);
// Gives it the maxima of amsgrad, as zeros.
void make_v_max(Core& core, State& state);

// In state_access.cc.
absl::Status check_arrays(const std::string& name, uint64_t elements, const StateSummary& summary,
                          std::span<const std::span<const std::byte>> arrays);
absl::Status no_such_array(const std::string& name, size_t array, uint64_t offset_bytes,
                           size_t bytes);

}  // namespace spillway::engine
