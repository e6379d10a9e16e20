// An operation with its tensors taken out, so that it can be called on tiles of them, or later.
#pragma once

#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {

class Pattern {
 public:
  // Whether it has one result at most, and no list of several tensors.
  static bool suits(const Invocation& call);
  // Appends the call's tensors to `operands`.
  Pattern(const Invocation& call, std::vector<at::Tensor>& operands);

  bool writes(size_t operand) const { return places_[operand].access != Access::kRead; }
  bool is_out(size_t operand) const {
    return op_.schema().arguments()[places_[operand].index].is_out();
  }

  // Undefined for an operation with no result.
  at::Tensor operator()(at::TensorList operands) const;
  // What the operation returns if that is its result.
  torch::jit::Stack results_of(const at::Tensor& result) const;

 private:
  struct Place {
    size_t index;
    bool listed;
    Access access;
  };

  c10::OperatorHandle op_;
  torch::jit::Stack rest_;
  std::vector<Place> places_;
};

}  // namespace spillway::libtorch
