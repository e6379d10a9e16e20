// Scales gradients by a note beside them, which their update applies.
#pragma once

#include "engine/step.h"

namespace spillway::engine {

absl::Status unscale_grad(Core& core, std::span<const Parameter> parameters, double loss_scale);
// It calls `add_up` once, before it changes anything.
absl::StatusOr<Clipping> clip_grad_norm(Core& core, std::span<const Parameter> parameters,
                                        double max_norm, AddUp add_up);

absl::StatusOr<double> gradient_norm(Core& core, TensorId gradient);
absl::Status scale_gradient(Core& core, TensorId gradient, float factor);

}  // namespace spillway::engine
