// The part of Member that takes turns. member_order.cc has the rest.

#include "libtorch/interleave/member.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <torch/csrc/autograd/function.h>

#include "libtorch/platform/waiting.h"

namespace spillway::libtorch {
namespace {

namespace autograd = torch::autograd;

// The calls of all process groups count as changes of one thing.
constexpr SharedKey kCollectives = 0;

// All micro-batches share a parameter's node, which is locked while it runs. Only such nodes have
// the highest sequence number.
bool is_accumulating() {
  if (!is_in_backward()) return false;
  const auto node = autograd::get_current_node();
  return node && node->sequence_nr() == UINT64_MAX;
}

bool is_parameter(const at::Tensor& tensor) { return tensor.requires_grad() && tensor.is_leaf(); }

bool may_be_cast(const c10::OperatorHandle& op, OpKind kind, const at::Tensor& parameter) {
  const c10::DeviceType device = parameter.device().type();
  return parameter.scalar_type() == c10::kFloat && at::autocast::is_autocast_enabled(device) &&
         (kind == OpKind::kComposite || kind == OpKind::kRecurrent ||
          op.hasKernelForDispatchKey(
              at::autocast::get_autocast_dispatch_key_from_device_type(device)));
}

// It is given the running statistics, and reads them only if its forward pass did not change them.
bool is_backward_of_batch_norm(const c10::FunctionSchema& schema) {
  return schema.name().ends_with("batch_norm_backward");
}

}  // namespace

void Member::run(const Work& work) {
  running = this;
  const auto leave = c10::make_scope_exit([] { running = nullptr; });
  const c10::impl::IncludeDispatchKeyGuard everything(watched_ ? c10::DispatchKeySet(kKey)
                                                               : c10::DispatchKeySet());
  work.run(index_);
}

void Member::run_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                           absl::FunctionRef<void(bool)> run) {
  if (!knows_of_cancel_) check_cancelled();
  const c10::FunctionSchema& schema = op.schema();
  const OpKind kind = rule_for(op).kind;
  const size_t base = stack.size() - schema.arguments().size();
  const c10::ArrayRef<c10::IValue> arguments = c10::ArrayRef(stack).slice(base);
  Operands operands;
  bool any_tagged = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      any_tagged |= is_tagged(tensor);
      if (plain_storage_of(tensor) != nullptr)
        operands.push_back({&tensor, access_of(schema, i, arguments) != Access::kRead});
    });
  }
  const bool has_values = kind != OpKind::kShapeOnly && kind != OpKind::kAssign;
  if (is_accumulating()) {
    // A hook may look at the gradient, while autograd's own addition goes on with the sum.
    const bool adds =
        kind == OpKind::kAccumulate && arguments[2].isInt() && arguments[2].toInt() == 1;
    for (size_t i = adds ? 1 : 0; i < operands.size(); ++i) end_sum(*operands[i].tensor);
    return run(any_tagged);
  }
  note_pass();
  if (has_values) use_weights(operands);
  if (!watched_) return run(any_tagged);

  if (kind == OpKind::kCollective)
    access(kCollectives, /*writes=*/true, [] { return "a process group"; });
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator()) draw_from(argument.toGenerator());
  }
  absl::InlinedVector<const c10::StorageImpl*, 6> given;
  absl::InlinedVector<at::Tensor, 2> parameters;
  bool from_weights = false;
  for (const Operand& operand : operands) {
    const at::Tensor& tensor = *operand.tensor;
    given.push_back(plain_storage_of(tensor));
    from_weights = from_weights || profiler_.is_from_weights(given.back()) ||
                   (tensor.dim() > 1 && weights_of(tensor) != nullptr);
    note_place_in_graph(tensor);
    if (has_values && !is_backward_of_batch_norm(schema)) touch(operand);
    if (!is_parameter(tensor) || profiler_.has_made(given.back())) continue;
    note_parameter(tensor, has_values && may_be_cast(op, kind, tensor));
    parameters.push_back(tensor);
  }

  run(any_tagged);

  for (const at::Tensor& parameter : parameters) watch_gradient(parameter);
  for (const c10::IValue& value : c10::ArrayRef(stack).slice(base)) {
    each_tensor(value, [&](const at::Tensor& result) {
      const c10::StorageImpl* const storage = plain_storage_of(result);
      if (storage != nullptr && std::ranges::find(given, storage) == given.end())
        profiler_.note_made(result, from_weights);
    });
  }
}

MicroBatch::Hold Member::before_lease(at::TensorList tensors, Access access) {
  Operands operands;
  for (const at::Tensor& tensor : tensors) {
    if (plain_storage_of(tensor) != nullptr) operands.push_back({&tensor, access != Access::kRead});
  }
  if (is_accumulating()) {
    for (const Operand& operand : operands) end_sum(*operand.tensor);
    return hold_;
  }
  note_pass();
  use_weights(operands);
  if (!watched_) return hold_;
  for (const Operand& operand : operands) {
    note_place_in_graph(*operand.tensor);
    touch(operand);
    if (!is_parameter(*operand.tensor)) continue;
    note_parameter(*operand.tensor, /*may_be_cast=*/false);
    watch_gradient(*operand.tensor);
  }
  return hold_;
}

// It puts older values back while it runs, and those are not for the others to see.
MicroBatch::Hold Member::before_recomputation() {
  has_point_due_ = true;
  pass_point_after_gradient();
  return hold_;
}

const ManagedStorage* Member::weights_of(const at::Tensor& tensor) const {
  const ManagedStorage* storage = is_tagged(tensor) ? ManagedStorage::of(tensor) : nullptr;
  if (storage != nullptr && storage->is_cast()) storage = storage->source_of_cast();
  const bool is_own = storage != nullptr && storage->role() == Role::kParameter &&
                      storage->runtime().get() == &group_.runtime;
  return is_own ? storage : nullptr;
}

void Member::use_weights(const Operands& operands) {
  bool is_first = true;
  for (const Operand& operand : operands) {
    const ManagedStorage* const weights = weights_of(*operand.tensor);
    if (weights == nullptr) continue;
    check_cancelled();
    if (first_weights_ == nullptr) {
      first_weights_ = weights;
      profiler_.profile.tier = tier_of(weights->device());
      group_.process.fork(index_);
      group_.frontend.fork(index_);
      group_.on_first_weights(*weights);
    } else if (weights == first_weights_ && is_in_backward()) {
      group_.process.fork(index_);
    }
    if (!watched_) return;
    const uint64_t name = name_next_use(*weights, /*of_gradient=*/false);
    if (std::exchange(is_first, false)) pass_point(name);
    profiler_.add_use({reinterpret_cast<uintptr_t>(weights), weights->bytes()});
  }
  if (is_first) pass_point_after_gradient();
}

// A tiled weight with two uses has a gradient in the store from the one to the other.
uint64_t Member::name_next_use(const ManagedStorage& weights, bool of_gradient) {
  const size_t hash = c10::get_hash(weights.name(), of_gradient);
  const uint64_t count = ++uses_[hash];
  if (count == 2 && weights.tiled() && !is_in_backward())
    profiler_.profile.unsummed_bytes += weights.bytes();
  return last_name_ = c10::get_hash(hash, count);
}

// After backward there is nothing left to share, and `total += loss.item()` must not be cut in two.
void Member::pass_point_after_gradient() {
  if (!has_point_due_ || !watched_ || !is_in_backward()) return;
  pass_point(last_name_ = c10::get_hash(last_name_, uses_.size()));
}

void Member::pass_point(uint64_t name) {
  has_point_due_ = false;
  if (hold_.use_count() > 1) return;
  const uint64_t live_bytes = profiler_.add_point(name);
  const auto found = group_.stops.find(name);
  if (found == group_.stops.end() || found->second.block <= block_) return;
  const auto [block, usual_bytes] = found->second;
  if (block_ == 0 && usual_bytes > 0)
    size_ = static_cast<double>(live_bytes) / static_cast<double>(usual_bytes);
  block_ = block;
  yield();
}

void Member::yield() {
  saved_in_turn_bytes_ = 0;
  wait_for_other_thread([this] { worker_.yield(); });
  check_cancelled();
}

// After the first time only weights are refused, so that code which cleans up can still run.
void Member::check_cancelled() {
  if (!group_.is_cancelled) return;
  knows_of_cancel_ = true;
  TORCH_CHECK(false, "spillway: this micro-batch ends, since another has failed or the call was ",
              "interrupted");
}

void Member::before_gradient(const at::Tensor& parameter, const at::Tensor& incoming) {
  if (!watched_ || accesses_.find(gradient_key(parameter)) == nullptr) {
    return;
  }
  note_pass();
  profiler_.give_up(plain_storage_of(incoming));
  before_adding_to_gradient(parameter);
  if (const ManagedStorage* const weights = weights_of(parameter)) {
    name_next_use(*weights, /*of_gradient=*/true);
    profiler_.add_use({gradient_key(parameter), parameter.nbytes(), /*gradient=*/true});
  }
  arrived_ = parameter;
  has_point_due_ = true;
}

// Call it before anything else that a micro-batch does.
void Member::note_pass() {
  note_arrived();
  if (is_in_backward() && std::exchange(has_used_parameters_, false)) ++accesses_.rounds;
}

bool Member::sum_on_device(const at::Tensor& part, const at::Tensor& values, bool lends) {
  const SharedKey key = gradient_key(arrived_);
  // In the block in which the passes turn round, the others have yet to use the parameter at all.
  const auto may_add = [&](const auto& other) {
    return other->index_ > index_ && !other->has_ended_ &&
           (other->accesses_.find(key) == nullptr ||
            ChangeOrder::owes_gradient(other->accesses_, key));
  };
  const bool more_follow =
      arrived_.defined() && block_fits() && std::ranges::any_of(group_.members, may_add);
  return group_.sums.add(part, values, lends, more_follow);
}

// What a recomputation saves is needed again within the turn.
std::optional<uint64_t> Member::activation_allowance(const Runtime& runtime) const {
  const bool may_spill = watched_ && &runtime == &group_.runtime && !is_in_backward();
  return may_spill ? std::optional(group_.outside_bytes) : std::nullopt;
}

void Member::note_saved(uint64_t bytes) {
  if (is_in_backward()) return;
  profiler_.profile.saved_bytes += bytes;
  saved_in_turn_bytes_ += bytes;
  if (block_fits()) group_.turn_bytes = std::max(group_.turn_bytes, saved_in_turn_bytes_);
}

}  // namespace spillway::libtorch
