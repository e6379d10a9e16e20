#include "libtorch/dispatch/op_rules.h"

#include <absl/container/node_hash_map.h>

#include <algorithm>
#include <string_view>

#include "core/mutex.h"
#include "libtorch/dispatch/gradient_ops.h"

namespace spillway::libtorch {
namespace {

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
  if (is_fused_update(name)) return OpKind::kPerTensor;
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

// Without what marks its form for lists, or the one that writes in place.
std::string_view plain_name_of(const c10::OperatorHandle& op) {
  std::string_view name = name_of(op);
  constexpr std::string_view kForeach = "_foreach_";
  if (name.starts_with(kForeach)) name.remove_prefix(kForeach.size());
  if (name.ends_with('_')) name.remove_suffix(1);
  return name;
}

bool is_arithmetic(const c10::OperatorHandle& op) {
  return among(plain_name_of(op),
               {"abs", "add", "addcdiv",    "addcmul", "clamp",   "clamp_max", "clamp_min",
                "div", "exp", "lerp",       "log",     "maximum", "minimum",   "mul",
                "neg", "pow", "reciprocal", "rsqrt",   "sign",    "sqrt",      "sub"});
}

// LibTorch's tag is missing from some overloads, so any overload of the name will do.
bool is_elementwise(const c10::OperatorHandle& op) {
  if (is_fill(op) || is_fused_update(name_of(op)) ||
      name_of(op) == "_amp_foreach_non_finite_check_and_unscale_") {
    return true;
  }
  const std::string_view name = plain_name_of(op);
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

auto way_with_weights(const c10::OperatorHandle& op) -> Results (*)(const Invocation&) {
  const std::string_view name = name_of(op);
  if (among(name, {"copy_", "clone", "_to_copy", "cat", "stack"})) return &copy_from_files;
  return among(name, {"_grouped_mm", "index", "index_select", "linear", "matmul", "mm"})
             ? &use_experts
             : nullptr;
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
            .on_weights = way_with_weights(op),
            .decomposes = decomposes(op),
            .replaces = is_fill(op) || name_of(op) == "copy_" || has_out(op.schema())};
  rule.repeatable = (rule.in_tiles == &map_in_tiles || rule.in_tiles == &copy_in_tiles) &&
                    !op.schema().is_mutable() && op.schema().returns().size() == 1 &&
                    !op.hasTag(at::Tag::nondeterministic_seeded);
  rule.arithmetic = rule.in_tiles == &map_in_tiles && is_arithmetic(op);
  if (!op.schema().is_mutable() || kind == OpKind::kShapeOnly || name_of(op) == "copy_")
    return rule;
  rule.functional = functional_form_of(op);
  if (rule.functional && way_to_tile(*rule.functional, classify(*rule.functional)) == nullptr &&
      (rule.in_tiles == nullptr || !decomposes(*rule.functional))) {
    rule.functional.reset();
  }
  return rule;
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

}  // namespace spillway::libtorch
