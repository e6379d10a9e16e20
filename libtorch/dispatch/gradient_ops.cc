#include "libtorch/dispatch/gradient_ops.h"

#include <ATen/ops/full.h>

#include <algorithm>
#include <cmath>

#include "libtorch/storage/gradients.h"
#include "libtorch/tiling/tiled_operands.h"

namespace spillway::libtorch {
namespace {

using at::Tensor;

// The first argument's tensors, or none unless each is a whole gradient.
std::vector<Tensor> gradients_of(const Invocation& call) {
  const c10::IValue& first = call.arguments[0];
  std::vector<Tensor> all =
      first.isTensor() ? std::vector{first.toTensor()} : first.toTensorVector();
  const bool suited = std::ranges::all_of(all, [](const Tensor& tensor) {
    const ManagedStorage* const storage = whole_gradient(tensor);
    return storage != nullptr && !tensor.requires_grad() && !storage->shared() &&
           !storage->is_leased();
  });
  return suited ? all : std::vector<Tensor>();
}

double norm_of(const Tensor& gradient) {
  const ManagedStorage& storage = *stored(gradient);
  return check(storage.engine().gradient_norm(storage.id()));
}

// Nothing unless it is one number from 0 to 1.
std::optional<float> shrinking_factor(const c10::IValue& value) {
  const bool in_tensor = value.isTensor() && value.toTensor().numel() == 1 &&
                         value.toTensor().dim() <= 1 && !value.toTensor().requires_grad();
  if (!in_tensor && !value.isScalar()) return std::nullopt;
  const c10::Scalar factor = in_tensor ? value.toTensor().item() : value.toScalar();
  const bool shrinks = !factor.isComplex() && factor.toDouble() >= 0 && factor.toDouble() <= 1;
  return shrinks ? std::optional(factor.toFloat()) : std::nullopt;
}

void shrink(at::TensorList gradients, float factor) {
  for (const Tensor& gradient : gradients) {
    const ManagedStorage& storage = *stored(gradient);
    check(storage.engine().scale_gradient(storage.id(), factor));
    note_written(gradient);
  }
}

}  // namespace

Results measure_gradients(const Invocation& call) {
  const c10::IValue order = call[call.name() == "norm" ? "p" : "ord"];
  const c10::IValue dimensions = call["dim"];
  // An optimizer has to get its own bits, and is about to read the gradient anyway.
  if (StepScope::current() != nullptr || call.op.schema().is_mutable() || !order.isScalar() ||
      !order.toScalar().equal(2) ||
      !(dimensions.isNone() || (dimensions.isList() && dimensions.toListRef().empty())) ||
      call["keepdim"].toOptional<bool>().value_or(false)) {
    return std::nullopt;
  }
  std::vector<Tensor> norms = gradients_of(call);
  if (norms.empty() || (norms[0].is_cpu() && !NormsFromSums::is_on())) return std::nullopt;
  for (Tensor& each : norms) {
    const auto type = call["dtype"].toOptional<c10::ScalarType>().value_or(each.scalar_type());
    // A norm beyond the dtype's range is infinite, where filling with it would be an error.
    each = at::full({}, norm_of(each), each.options().dtype(c10::kDouble)).to(type);
  }
  return torch::jit::Stack{call.arguments[0].isTensor() ? c10::IValue(norms[0]) : norms};
}

Results shrink_gradients(const Invocation& call) {
  const std::vector<Tensor> gradients = gradients_of(call);
  const std::optional<float> factor =
      gradients.empty() ? std::nullopt : shrinking_factor(call.arguments[1]);
  if (!factor) return std::nullopt;
  shrink(gradients, *factor);
  return call.op.schema().returns().empty() ? torch::jit::Stack() : torch::jit::Stack{gradients[0]};
}

Results unscale_gradients(const Invocation& call) {
  const std::vector<Tensor> gradients = gradients_of(call);
  const std::optional<float> factor =
      gradients.empty() ? std::nullopt : shrinking_factor(call["inv_scale"]);
  if (!factor) return std::nullopt;
  if (!std::ranges::all_of(gradients,
                           [](const Tensor& each) { return std::isfinite(norm_of(each)); })) {
    call["found_inf"].toTensor().fill_(1);
  }
  shrink(gradients, *factor);
  return torch::jit::Stack();
}

}  // namespace spillway::libtorch
