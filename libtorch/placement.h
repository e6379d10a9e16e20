// Takes a module to a device that could not hold it whole.
#pragma once

#include <torch/nn/module.h>

#include "libtorch/runtime.h"

namespace spillway::libtorch {

// As `module.to(device)`, with each tensor managed as soon as it has arrived.
void move_module(const std::shared_ptr<Runtime>& runtime, torch::nn::Module& module,
                 c10::Device device);

}  // namespace spillway::libtorch
