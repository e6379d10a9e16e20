// Moves a module's tensors into the store.
#pragma once

#include <torch/nn/module.h>

#include "libtorch/storage/runtime.h"

namespace spillway::libtorch {

// They get the names that they have in the module.
void adopt_module(const std::shared_ptr<Runtime>& runtime, const torch::nn::Module& module);

}  // namespace spillway::libtorch
