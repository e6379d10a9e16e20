// Decides whether a step is taken, and hands its updates to the pipeline.
#pragma once

#include "engine/core.h"

namespace spillway::engine {

// Gives the sum of all ranks' numbers, or the first of their errors.
using AddUp = absl::FunctionRef<absl::StatusOr<double>(const absl::StatusOr<double>&)>;
inline absl::StatusOr<double> alone(const absl::StatusOr<double>& own) { return own; }

// It calls `add_up` once, before it changes anything.
absl::StatusOr<bool> step(Core& core, std::span<const ParameterGroup> groups, AddUp add_up);

// An optimizer is known by its first weights.
TensorId optimizer_of(std::span<const ParameterGroup> groups);

}  // namespace spillway::engine
