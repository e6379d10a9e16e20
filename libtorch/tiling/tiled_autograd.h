// Backward for operations that ran in tiles. A tiled tensor's gradient is managed from the start.
#pragma once

#include "libtorch/storage/tiles.h"

namespace spillway::libtorch {

// The gradient of one operand, which is added up a tile at a time.
class GradientSum {
 public:
  // One that is `delivered` is the parameter's own gradient already.
  GradientSum(at::Tensor gradient, Layout operand, bool delivered = false)
      : gradient_(std::move(gradient)), operand_(std::move(operand)), delivered_(delivered) {}

  // `values` have the sizes of that tile of the operand, and any dtype and device.
  void add(const Tile& tile, const at::Tensor& values);
  // What autograd is to pass on.
  at::Tensor total() const { return delivered_ ? at::Tensor() : gradient_; }

 private:
  at::Tensor gradient_;
  Layout operand_;  // within the gradient
  bool delivered_;
};

// It is given a sum for each operand whose gradient is wanted.
using GradientSums = std::vector<std::optional<GradientSum>>;
using Backward =
    std::function<void(const at::Tensor& gradient, at::TensorList saved, GradientSums& sums)>;

// The same by operations that autograd can record, for a second derivative. It returns a gradient
// for each operand that is `wanted`.
using Derivative = std::function<std::vector<at::Tensor>(
    const at::Tensor& gradient, at::TensorList saved, const std::vector<bool>& wanted)>;

bool is_recorded(at::TensorList operands);

// Returns `result` as a function of the operands, if autograd is recording. Unless something
// watches a tiled view, it passes its gradient straight to its base. The functions must hold no
// operand: those that they need are `saved`, where some may be undefined. Either may be null.
at::Tensor record(const at::Tensor& result, at::TensorList operands, at::TensorList saved,
                  Backward backward, Derivative derivative = nullptr);

// Calls `write`, which gives `target` those values of its own sizes, and tells autograd.
void record_overwrite(const at::Tensor& target, const at::Tensor& values,
                      const std::function<void()>& write);

}  // namespace spillway::libtorch
