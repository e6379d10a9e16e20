// Moves each gradient of a parameter into the store as soon as backward has made it.
#pragma once

#include <ATen/core/Tensor.h>

namespace spillway::libtorch {

// It works through hooks on the parameter's accumulator node, which leaves the tensor's own hook
// slots to the user. A tensor refers to that node only weakly, so this keeps it alive.
class GradientHook {
 public:
  // The parameter's one, which lasts as long as any optimizer holds it.
  static std::shared_ptr<GradientHook> of(const at::Tensor& parameter);
  // For each managed tensor that an operation is given. Autograd would make a parameter's node here
  // if nothing kept it alive, and this does what that would: it follows a change of device, dtype
  // or shape, and takes the current stream.
  static void note_use(const at::Tensor& tensor);
  // Whether these are values that autograd is accumulating on this thread, and that nothing else
  // has.
  static bool is_incoming_and_unshared(const at::Tensor& values);

  ~GradientHook();
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;

  // Does nothing unless the parameter has another node, which a change of dtype or device gives it.
  void attach();

 private:
  struct Hooks;
  explicit GradientHook(at::Tensor parameter);

  const at::Tensor parameter_;
  std::mutex mutex_;
  std::unique_ptr<Hooks> hooks_;
};

}  // namespace spillway::libtorch
