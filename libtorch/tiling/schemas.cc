#include "libtorch/tiling/schemas.h"

namespace spillway::libtorch {
namespace {

// Batch norm's schemas do not say that it updates its running statistics.
bool updates_running_statistics(const c10::FunctionSchema& schema, size_t index,
                                c10::ArrayRef<c10::IValue> arguments) {
  const std::string_view name = schema.arguments()[index].name();
  if ((name != "running_mean" && name != "running_var") || schema.name().ends_with("backward") ||
      schema.name().find("no_") != std::string::npos) {
    return false;
  }
  const std::optional<int> training = schema.argumentIndexWithName("training");
  return !training || !arguments[*training].isBool() || arguments[*training].toBool();
}

}  // namespace

bool is_fill(const c10::OperatorHandle& op) {
  return among(name_of(op), {"fill_", "zero_"}) || is_random_fill(op);
}

bool is_random_fill(const c10::OperatorHandle& op) {
  return among(name_of(op), {"uniform_", "normal_", "random_", "bernoulli_", "exponential_",
                             "log_normal_", "cauchy_", "geometric_"});
}

Access access_of(const c10::FunctionSchema& schema, size_t index,
                 c10::ArrayRef<c10::IValue> arguments) {
  if (name_of(schema) == "set_") return Access::kRead;
  // It writes gradients only to unscale them.
  if (is_fused_update(name_of(schema)) && schema.arguments()[index].name() == "grads") {
    const c10::IValue& scale = arguments[*schema.argumentIndexWithName("grad_scale")];
    return scale.isTensor() && scale.toTensor().defined() ? Access::kWrite : Access::kRead;
  }
  // These schemas do not say what is written.
  if (schema.name().starts_with(kDistributed)) {
    const bool reads =
        schema.name() == "c10d::send" || schema.arguments()[index].name().starts_with("input");
    return reads ? Access::kRead : Access::kWrite;
  }
  const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
  const bool declared =
      alias != nullptr &&
      (alias->isWrite() || std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite));
  // An inferred schema, with arguments named _0, _1 and so on, cannot say what is written.
  const bool unknown = !schema.name().starts_with(kAten) &&
                       schema.arguments()[index].name() == "_" + std::to_string(index);
  return declared || unknown || updates_running_statistics(schema, index, arguments)
             ? Access::kWrite
             : Access::kRead;
}

}  // namespace spillway::libtorch
