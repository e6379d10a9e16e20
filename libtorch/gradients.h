// Keeps `p.grad()` a real tensor whose bytes are a gradient of the engine.
#pragma once

#include "libtorch/managed_storage.h"

namespace spillway::libtorch {

// The engine's gradient that `gradient` shows, if it is one and is laid out like `parameter`.
TensorId gradient_id(const at::Tensor& gradient, const at::Tensor& parameter,
                     const ManagedStorage& weights);

// A managed gradient with the given values, laid out like `parameter`.
at::Tensor managed_gradient(const at::Tensor& values, const at::Tensor& parameter,
                            const ManagedStorage& weights);

// `gradient.add_(addend)` and `gradient.zero_()` without a lease: the first sums the squares on the
// way, and the second does not wait for the update. False if the tensors do not allow that.
bool try_accumulate(const at::Tensor& gradient, const at::Tensor& addend);
bool try_zero(const at::Tensor& gradient);

// Moves each gradient of a parameter into the store as soon as backward has made it.
class GradientCatcher {
 public:
  explicit GradientCatcher(const at::Tensor& parameter);
  ~GradientCatcher();
  GradientCatcher(const GradientCatcher&) = delete;
  GradientCatcher& operator=(const GradientCatcher&) = delete;

  // False once the parameter has another accumulator, which a change of dtype gives it.
  bool attached() const;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// Whether the two have their elements in the same order in memory.
bool same_layout(c10::IntArrayRef sizes, c10::IntArrayRef strides, const at::Tensor& other);

}  // namespace spillway::libtorch
