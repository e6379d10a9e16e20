// Takes a module to a device or a dtype, where it could not be whole.
#pragma once

#include <torch/nn/module.h>

#include "libtorch/runtime.h"

namespace spillway::libtorch {

// As `module.to(device, dtype)`, with each tensor managed as soon as it has arrived. Only
// floating-point tensors change their dtype.
void move_module(const std::shared_ptr<Runtime>& runtime, torch::nn::Module& module,
                 std::optional<c10::Device> device, std::optional<c10::ScalarType> dtype);

}  // namespace spillway::libtorch
