#include "libtorch/tiling/pattern.h"

#include "libtorch/tiling/schemas.h"

namespace spillway::libtorch {

bool Pattern::suits(const Invocation& call) {
  return call.op.schema().returns().size() <= 1 &&
         std::ranges::none_of(call.arguments, [](const c10::IValue& value) {
           return value.isTensorList() && value.toListRef().size() > 1;
         });
}

Pattern::Pattern(const Invocation& call, std::vector<at::Tensor>& operands)
    : op_(call.op), rest_(call.arguments.vec()) {
  for (size_t i = 0; i < rest_.size(); ++i) {
    const bool listed = rest_[i].isTensorList() && !rest_[i].toListRef().empty();
    const c10::IValue value = listed ? rest_[i].toListRef()[0] : rest_[i];
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    operands.push_back(value.toTensor());
    places_.push_back({i, listed, access_of(op_.schema(), i, call.arguments)});
    rest_[i] = {};
  }
}

at::Tensor Pattern::operator()(at::TensorList operands) const {
  torch::jit::Stack stack = rest_;
  for (size_t i = 0; i < places_.size(); ++i)
    stack[places_[i].index] = places_[i].listed ? c10::IValue(operands.slice(i, 1)) : operands[i];
  op_.callBoxed(stack);
  if (stack.empty()) return {};
  return stack[0].isTensor() ? stack[0].toTensor() : stack[0].toListRef()[0].toTensor();
}

torch::jit::Stack Pattern::results_of(const at::Tensor& result) const {
  const auto& returns = op_.schema().returns();
  if (returns.empty()) return {};
  const bool listed = returns[0].type()->kind() == c10::TypeKind::ListType;
  return {listed ? c10::IValue(std::vector{result}) : result};
}

}  // namespace spillway::libtorch
