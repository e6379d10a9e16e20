// The fused SGD update, as a pure function over arrays.
#pragma once

#include "optim/update_rule.h"

namespace spillway::optim {

// What one step needs of its hyperparameters.
struct SgdCoefficients {
  static SgdCoefficients make(const UpdateInputs& inputs);

  float gradient_scale = 1;
  float weight_decay = 0;
  float momentum = 0;
  float one_minus_dampening = 1;
  float lr = 0;
  bool nesterov = false;
  bool starts_momentum = false;  // so the momentum becomes the gradient, undamped
  uint32_t noise = 0;            // decides how a compact master is rounded
};

// The momentum is `arrays.state[0]`, or null for none. Each element's result is bit for bit that of
// optim/sgd_reference.h, on the terms of Adam's update.
void sgd_update(const SgdCoefficients& coefficients, StateFormat format,
                const UpdateArrays& arrays);

}  // namespace spillway::optim
