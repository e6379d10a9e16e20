// An optimizer's state as tensors, under the names that PyTorch's state_dict gives them.
#pragma once

#include <map>

#include "libtorch/trainer.h"

namespace spillway::libtorch {

// "step", and "exp_avg" with "exp_avg_sq" or, for compact state, "codes", "scales" and "seed".
// There may also be "max_exp_avg_sq", and the "master" of a 16-bit parameter.
using StateTensors = std::map<std::string, at::Tensor>;
// By the parameter's place among all the groups.
using OptimizerTensors = std::map<size_t, StateTensors>;

// Managed copies, for the parameters that have taken a step.
OptimizerTensors copy_state(Trainer& trainer, std::span<const TensorGroup> groups);

// The other parameters start again. Names and shapes are checked before anything changes. One
// parameter's tensors at a time pass through ordinary memory.
void set_state(Trainer& trainer, std::span<const TensorGroup> groups,
               const OptimizerTensors& state);

}  // namespace spillway::libtorch
