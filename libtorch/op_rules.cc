#include "libtorch/op_rules.h"

#include <absl/container/node_hash_map.h>

#include <algorithm>
#include <string_view>

#include "core/mutex.h"
#include "libtorch/gradient_ops.h"

namespace spillway::libtorch {
namespace {

constexpr std::string_view kAten = "aten::";
constexpr std::string_view kDistributed = "c10d::";

std::string_view name_of(const c10::FunctionSchema& schema) {
  const std::string_view name = schema.name();
  return name.starts_with(kAten) ? name.substr(kAten.size()) : "";
}
std::string_view name_of(const c10::OperatorHandle& op) { return name_of(op.schema()); }

bool among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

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
  const std::string_view name = name_of(op);
  // These composites read some of their arguments themselves.
  if (among(name, {"tensor_split", "ctc_loss", "max_pool1d", "quantile", "nanquantile"}))
    return OpKind::kLease;
  // It touches no bytes, but asks for both data pointers to see if the storages are one.
  if (name == "set_") return OpKind::kLease;
  if (among(name, {"lstm", "gru", "rnn_tanh", "rnn_relu"})) return OpKind::kRecurrent;
  if (name == "_has_compatible_shallow_copy_type") return OpKind::kAssign;
  if (name == "cudnn_is_acceptable") return OpKind::kUseCudnn;
  if (only_composite(op)) return OpKind::kComposite;
  if (returns_only_views(schema) || name == "_unsafe_view" || op.hasTag(at::Tag::inplace_view))
    return OpKind::kShapeOnly;
  if (name.starts_with("_foreach_") || name.starts_with("_amp_foreach_")) {
    // A tensor of `scalars` has one element for each tensor of the list.
    const bool indexed = schema.overload_name().starts_with("Tensor") &&
                         schema.argumentIndexWithName("scalars").has_value();
    return indexed ? OpKind::kLease : OpKind::kPerTensor;
  }
  if (name == "add_" && schema.overload_name() == "Tensor") return OpKind::kAccumulate;
  if (name == "zero_") return OpKind::kZero;
  if (schema.is_mutable()) return OpKind::kLease;
  if (name == "_to_copy") return OpKind::kConvert;
  if (name == "cat" || name == "stack") return OpKind::kGather;
  const bool factory =
      among(name, {"empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "empty_like",
                   "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_empty",
                   "new_empty_strided", "new_zeros", "new_ones", "new_full"}) ||
      (name == "normal" && schema.overload_name() == "float_float");
  return factory ? OpKind::kFactory : OpKind::kLease;
}

// LibTorch's tag is missing from some overloads, so any overload of the name will do.
bool is_elementwise(const c10::OperatorHandle& op) {
  std::string_view name = name_of(op);
  if (is_fill(op) || name == "_amp_foreach_non_finite_check_and_unscale_") return true;
  constexpr std::string_view kForeach = "_foreach_";
  if (name.starts_with(kForeach)) name.remove_prefix(kForeach.size());
  if (name.ends_with('_')) name.remove_suffix(1);
  if (among(name, {"copy", "zero"})) return true;
  const std::string functional = std::string(kAten) + std::string(name);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  return op.hasTag(at::Tag::pointwise) ||
         std::ranges::any_of(std::array{"", "Tensor", "Scalar"}, [&](const char* overload) {
           const auto other = dispatcher.findSchema({functional, overload});
           return other && other->hasTag(at::Tag::pointwise);
         });
}

auto way_to_tile(const c10::OperatorHandle& op, OpKind kind) -> Results (*)(const Invocation&) {
  const std::string_view name = name_of(op);
  if (kind == OpKind::kRecurrent) return &recur_in_tiles;
  if (among(name, {"linear", "matmul", "mm", "mv", "dot", "bmm", "addmm", "addmv", "baddbmm",
                   "_addmm_activation"}))
    return &multiply_in_tiles;
  if (among(name, {"addmm_", "addr_"})) return &add_product_in_tiles;
  if (among(name, {"embedding", "embedding_bag", "embedding_renorm_", "index", "index_select",
                   "index_put_", "index_fill_", "index_copy_", "index_add_"})) {
    return &use_rows_in_tiles;
  }
  if (kind == OpKind::kComposite || kind == OpKind::kShapeOnly) return nullptr;
  if (among(name, {"cat", "stack"})) return &join_in_tiles;
  if (among(name, {"slice_backward", "select_backward"})) return &spread_in_tiles;
  if (among(name, {"copy_", "clone", "_to_copy"})) return &copy_in_tiles;
  if (among(name, {"equal", "allclose"})) return &compare_in_tiles;
  if (among(name, {"sum", "mean", "prod", "var", "std", "norm", "linalg_vector_norm",
                   "_foreach_norm", "_foreach_max", "max", "min", "amax", "amin", "argmax",
                   "argmin", "any", "all", "count_nonzero"})) {
    return &reduce_in_tiles;
  }
  return is_elementwise(op) ? &map_in_tiles : nullptr;
}

auto way_with_gradients(const c10::OperatorHandle& op) -> Results (*)(const Invocation&) {
  const std::string_view name = name_of(op);
  if (among(name, {"norm", "linalg_vector_norm", "_foreach_norm"})) return &measure_gradients;
  if (among(name, {"mul_", "_foreach_mul_"})) return &shrink_gradients;
  return name == "_amp_foreach_non_finite_check_and_unscale_" ? &unscale_gradients : nullptr;
}

bool decomposes(const c10::OperatorHandle& op) {
  using enum c10::DispatchKey;
  return !op.schema().is_mutable() &&
         (among(name_of(op), {"_transformer_encoder_layer_fwd", "_native_multi_head_attention"}) ||
          (op.hasKernelForDispatchKey(CompositeExplicitAutograd) &&
           !op.hasKernelForDispatchKey(CPU) && !op.hasKernelForDispatchKey(CUDA)));
}

Rule make_rule(const c10::OperatorHandle& op) {
  const OpKind kind = classify(op);
  Rule rule{.kind = kind,
            .in_tiles = way_to_tile(op, kind),
            .on_gradients = way_with_gradients(op),
            .decomposes = decomposes(op),
            .replaces = is_fill(op) || name_of(op) == "copy_" || has_out(op.schema())};
  if (!op.schema().is_mutable() || kind == OpKind::kShapeOnly || name_of(op) == "copy_")
    return rule;
  rule.functional = functional_form_of(op);
  if (rule.functional && way_to_tile(*rule.functional, classify(*rule.functional)) == nullptr &&
      (rule.in_tiles == nullptr || !decomposes(*rule.functional))) {
    rule.functional.reset();
  }
  return rule;
}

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

const Rule& rule_for(const c10::OperatorHandle& op) {
  static const Rule kLeased, kCollective{OpKind::kCollective}, kComposite{OpKind::kComposite};
  const std::string& name = op.schema().name();
  if (name.starts_with(kDistributed)) return kCollective;
  // These only make the calls above, and wait for them.
  if (name.starts_with("_c10d_functional")) return kComposite;
  // Users' operations are composite by default, whatever they do, and can be unregistered.
  if (name_of(op).empty()) return kLeased;

  static Mutex mutex;
  static auto* const rules = new absl::node_hash_map<const c10::FunctionSchema*, Rule>;
  const UnwindableLock lock(mutex);
  const auto [known, is_new] = rules->try_emplace(&op.schema());
  if (is_new) known->second = make_rule(op);
  return known->second;
}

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
