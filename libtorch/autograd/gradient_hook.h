// Moves each gradient of a managed parameter into the store as soon as backward has made it.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace spillway::libtorch {

// It works through hooks on the parameter's accumulator node, which leaves the tensor's own hook
// slots to the user. That node lasts only as long as a graph has it, so each use looks for them.
class GradientHook {
 public:
  using NodePtr = decltype(torch::autograd::impl::grad_accumulator(at::Tensor()));

  // For each tagged tensor that an operation is given. Keep the result until autograd has seen the
  // operation. It is null unless the tensor is a parameter that will get a gradient.
  static NodePtr attach(const at::Tensor& tensor);
  // While the result is kept, that parameter has its hooks even if no operation has used it.
  static NodePtr keep(const at::Tensor& parameter);
  // Whether these are values that autograd is accumulating on this thread, and that nothing else
  // has.
  static bool is_incoming_and_unshared(const at::Tensor& values);
};

}  // namespace spillway::libtorch
