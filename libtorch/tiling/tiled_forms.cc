// The `out=` and in-place forms of tiled operations, by way of the forms that return a result.

#include <ATen/ATen.h>
#include <ATen/native/Resize.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include <algorithm>

#include "libtorch/tiling/tiled_autograd.h"
#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {
namespace {

bool has_same_inputs(const c10::FunctionSchema& writer, const c10::FunctionSchema& other) {
  std::vector<c10::Argument> inputs = writer.arguments();
  std::erase_if(inputs, [](const c10::Argument& each) { return each.is_out(); });
  return !other.is_mutable() &&
         std::ranges::equal(inputs, other.arguments(),
                            [](const c10::Argument& a, const c10::Argument& b) {
                              return a.name() == b.name() && *a.type() == *b.type();
                            });
}

}  // namespace

bool has_out(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.arguments(), &c10::Argument::is_out);
}

std::optional<c10::OperatorHandle> functional_form_of(const c10::OperatorHandle& op) {
  std::string name = op.schema().name();
  if (name.ends_with('_')) name.pop_back();
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& each : dispatcher.getAllOpNames()) {
    const auto other = each.name == name ? dispatcher.findSchema(each) : std::nullopt;
    if (other && has_same_inputs(op.schema(), other->schema()) &&
        other->schema().returns().size() == op.schema().returns().size()) {
      return other;
    }
  }
  return std::nullopt;
}

Results write_result_in_tiles(const Invocation& call, const c10::OperatorHandle& functional) {
  const c10::FunctionSchema& schema = call.op.schema();
  // The form that returns its result may be a clone and then this very operation.
  static thread_local const c10::FunctionSchema* innermost = nullptr;
  if (innermost == &schema || schema.returns().empty() ||
      !std::ranges::all_of(schema.returns(), [](const c10::Argument& each) {
        return each.type()->kind() == c10::TypeKind::TensorType;
      })) {
    return std::nullopt;
  }
  const auto leave =
      c10::make_scope_exit([outer = std::exchange(innermost, &schema)] { innermost = outer; });
  torch::jit::Stack stack, targets;
  for (size_t i = 0; i < call.arguments.size(); ++i)
    (schema.arguments()[i].is_out() ? targets : stack).push_back(call.arguments[i]);
  const bool in_place = targets.empty();
  const bool recorded = is_recorded(call.tensors());
  // LibTorch says why `out=` cannot be differentiated.
  if (recorded && !in_place) return std::nullopt;
  if (in_place) {
    targets.push_back(stack[0]);
    torch::autograd::check_inplace(call.tensor(0), recorded);
    // Backward may need the old values.
    if (recorded) stack[0] = call.tensor(0).clone();
  }
  functional.callBoxed(stack);
  for (size_t i = 0; i < targets.size(); ++i) {
    const at::Tensor& target = targets[i].toTensor();
    const at::Tensor& result = stack[i].toTensor();
    TORCH_CHECK(c10::canCast(result.scalar_type(), target.scalar_type()), "result type ",
                result.scalar_type(), " can't be cast to the desired output type ",
                target.scalar_type());
    TORCH_CHECK(!in_place || target.sizes() == result.sizes(), "output with shape ", target.sizes(),
                " doesn't match the broadcast shape ", result.sizes());
    if (at::native::resize_output_check(target, result.sizes())) target.resize_(result.sizes());
    target.copy_(result);
  }
  return targets;
}

}  // namespace spillway::libtorch
