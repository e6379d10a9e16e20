// Takes tensors to a device or a dtype, where their model could not be whole.
#pragma once

#include <torch/nn/module.h>

#include "libtorch/storage/runtime.h"

namespace spillway::libtorch {

// What is unset stays as it is, and only floating-point tensors change their dtype.
struct Destination {
  std::optional<c10::Device> device;
  std::optional<c10::ScalarType> dtype;
};

// As `module.to(device, dtype)`, with each tensor managed as soon as it has arrived. Values go from
// host memory to host memory, so it needs no room on the card.
void move_module(const std::shared_ptr<Runtime>& runtime, torch::nn::Module& module,
                 Destination destination);
// The same for one tensor and its gradient, in place. It does nothing unless the tensor is managed.
void move_if_managed(const at::Tensor& tensor, Destination destination);

}  // namespace spillway::libtorch
