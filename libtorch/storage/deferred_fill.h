// A random fill that `build` has put off, in the hope that something overwrites the tensor.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace spillway::libtorch {

// It has a seed of its own, so its values do not depend on when it is done.
struct DeferredFill {
  // Checks the arguments of that call, and draws the seed from its generator.
  DeferredFill(const c10::OperatorHandle& fill, c10::ArrayRef<c10::IValue> given);
  // Fills an ordinary tensor on the CPU.
  void apply(const at::Tensor& tensor, const at::Generator& generator) const;

  c10::OperatorHandle op;
  torch::jit::Stack arguments;  // without the tensor and the generator
  uint64_t seed = 0;
};

}  // namespace spillway::libtorch
