// Values that a forward pass computes from frozen quantized weights alone, as `w.to(dtype) *
// scale`.
//
// Autograd would save them all, and so hold the whole model in its large form. It gets a recipe for
// each instead, and backward computes them again. Each thread knows of those that it has made.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "libtorch/platform/internals.h"

namespace spillway::libtorch {

class Dequantized {
 public:
  // Call it before an operation that is a pure function of its arguments. Null unless its result
  // will be one of these.
  static std::shared_ptr<const Dequantized> result_of(const c10::OperatorHandle& op,
                                                      c10::ArrayRef<c10::IValue> arguments);
  // Call it with that result, which it tags.
  static void note(std::shared_ptr<const Dequantized> recipe, const at::Tensor& result);
  // Null for any other tensor, and for one whose weights have changed or gone since.
  static std::shared_ptr<const Dequantized> of(const at::Tensor& tensor);
  static bool any_alive();
  // It is about to be written, or its memory handed to code that may write it.
  static void forget(const at::Tensor& tensor);
  // For one of these. The result is empty until `forget` puts the tensor's memory there.
  static std::shared_ptr<const c10::Storage> watch(const at::Tensor& tensor);

  // It does not keep those alive itself, so whoever will call `compute` has to.
  std::vector<c10::Storage> weights() const;
  // New memory with its values.
  c10::Storage compute() const;

 private:
  // An argument that is a managed weight, or a view of another result.
  struct Operand {
    size_t index;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    uint64_t writes = 0;
    std::shared_ptr<const Dequantized> recipe;  // null for a weight
    Layout layout;
    c10::ScalarType type;
  };

  explicit Dequantized(const c10::OperatorHandle& op) : op_(op) {}
  bool is_current() const;

  const c10::OperatorHandle op_;
  torch::jit::Stack arguments_;
  std::vector<Operand> operands_;
};

}  // namespace spillway::libtorch
