#include "libtorch/op_rules.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <string_view>

#include "core/mutex.h"

namespace spillway::libtorch {
namespace {

constexpr std::string_view kAten = "aten::";

// A composite with a kernel of its own for the back end, such as `silu`, runs that kernel.
bool only_composite(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  return op.hasKernelForDispatchKey(CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(CPU) && !op.hasKernelForDispatchKey(CUDA) &&
         !op.hasKernelForDispatchKey(CompositeExplicitAutograd) &&
         !op.hasKernelForDispatchKey(CompositeExplicitAutogradNonFunctional);
}

bool returns_only_views(const c10::FunctionSchema& schema) {
  return !schema.returns().empty() && !schema.is_mutable() &&
         std::ranges::all_of(schema.returns(),
                             [](const c10::Argument& result) { return result.alias_info(); });
}

OpKind classify(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view name = std::string_view(schema.name()).substr(kAten.size());
  // These composites read their integer arguments themselves.
  if (name == "tensor_split" || name == "ctc_loss") return OpKind::kLease;
  // It touches no bytes, but asks for both data pointers to see if the storages are one.
  if (name == "set_") return OpKind::kLease;
  if (name == "lstm" || name == "gru" || name == "rnn_tanh" || name == "rnn_relu") {
    return OpKind::kRecurrent;
  }
  if (only_composite(op)) return OpKind::kComposite;
  if (returns_only_views(schema) || op.hasTag(at::Tag::inplace_view)) return OpKind::kShapeOnly;
  if (name.starts_with("_foreach_") || name.starts_with("_amp_foreach_")) {
    // A tensor of `scalars` has one element for each tensor of the list.
    const bool indexed = schema.overload_name().starts_with("Tensor") &&
                         schema.argumentIndexWithName("scalars").has_value();
    return indexed ? OpKind::kLease : OpKind::kPerTensor;
  }
  if (name == "add_" && schema.overload_name() == "Tensor") return OpKind::kAccumulate;
  if (name == "zero_") return OpKind::kZero;
  if (schema.is_mutable()) return OpKind::kLease;
  if (name == "cat" || name == "stack") return OpKind::kGather;
  for (const std::string_view factory :
       {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like",
        "new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}) {
    if (name == factory) return OpKind::kShapeOnly;
  }
  return OpKind::kLease;
}

// Batch norm's schemas do not say that it updates its running statistics.
bool updates_running_statistics(const c10::FunctionSchema& schema, size_t index,
                                c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = schema.arguments()[index].name();
  if ((name != "running_mean" && name != "running_var") || schema.name().ends_with("backward") ||
      schema.name().find("no_") != std::string::npos) {
    return false;
  }
  const std::optional<int> training = schema.argumentIndexWithName("training");
  return !training || !arguments[*training].isBool() || arguments[*training].toBool();
}

}  // namespace

OpKind kind_of(const c10::OperatorHandle& op) {
  // Users' operations are composite by default, whatever they do, and can be unregistered.
  if (!op.schema().name().starts_with(kAten)) return OpKind::kLease;

  static Mutex mutex;
  static auto* const kinds = new absl::flat_hash_map<const c10::FunctionSchema*, OpKind>;
  const MutexLock lock(mutex);
  const auto [known, is_new] = kinds->try_emplace(&op.schema());
  if (is_new) known->second = classify(op);
  return known->second;
}

Access access_of(const c10::FunctionSchema& schema, size_t index,
                 c10::ArrayRef<c10::IValue> arguments) {
  if (schema.name() == "aten::set_") return Access::kRead;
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
