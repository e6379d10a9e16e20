// Backward for operations that ran in tiles. A tiled tensor's gradient is managed from the start.
#pragma once

#include "libtorch/tiles.h"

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

bool is_recorded(at::TensorList operands);

// Returns `result` as a function of the operands, if autograd is recording. A tiled view passes its
// gradient straight to its base, since the view's own backward would need it whole. `backward` must
// hold no operand: those that it needs are `saved`, where some may be undefined.
at::Tensor record(const at::Tensor& result, at::TensorList operands, at::TensorList saved,
                  Backward backward);

}  // namespace spillway::libtorch
