// The part of Member that notes what it touches, and waits for the earlier micro-batches.

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "core/notice.h"
#include "libtorch/interleave/member.h"

namespace spillway::libtorch {
namespace {

namespace autograd = torch::autograd;

// Addresses are aligned, so these are no others' keys. A recomputation makes casts of its own.
SharedKey cast_key(const at::Tensor& parameter) {
  return gradient_key(parameter) + (is_in_backward() ? 2 : 1);
}

AddressPin pin_of_tensor(const at::Tensor& tensor) {
  return AddressPin(WeakTensor(tensor.getIntrusivePtr()));
}

AddressPin pin_of_storage(const at::Tensor& tensor) {
  return AddressPin(tensor.storage().getWeakStorageImpl());
}

std::string describe_shared(const at::Tensor& tensor) {
  const ManagedStorage* const storage = ManagedStorage::of(tensor);
  return storage != nullptr ? storage->name() : c10::str("a tensor of sizes ", tensor.sizes());
}

// It stays on the node, and does nothing outside a micro-batch.
class BeforeGradient final : public autograd::FunctionPreHook {
 public:
  explicit BeforeGradient(const autograd::AccumulateGrad& node) : node_(node) {}

  autograd::variable_list operator()(const autograd::variable_list& inputs) override {
    if (MicroBatch* const batch = MicroBatch::current())
      static_cast<Member*>(batch)->before_gradient(node_.variable, inputs.at(0));
    return inputs;
  }

 private:
  const autograd::AccumulateGrad& node_;
};

}  // namespace

Accesses::Entry& Member::entry_for(SharedKey key, absl::FunctionRef<AddressPin()> pin) {
  const auto [found, is_new] = accesses_.entries.try_emplace(key);
  if (is_new) found->second.pin = pin();
  return found->second;
}

void Member::touch(const Operand& operand) {
  const at::Tensor& tensor = *operand.tensor;
  const c10::StorageImpl* const storage = plain_storage_of(tensor);
  const auto name = [&] { return describe_shared(tensor); };
  if (const auto gradient = group_.gradients.find(storage); gradient != group_.gradients.end()) {
    const SharedKey key = gradient->second.first;
    accesses_.entries[key].is_gradient = true;
    access(key, operand.is_written, name);
  } else if (!profiler_.has_made(storage)) {
    const auto key = reinterpret_cast<SharedKey>(storage);
    entry_for(key, [&] { return pin_of_storage(tensor); });
    access(key, operand.is_written, name);
  }
  if (!group_.sums.empty()) end_sum(tensor);
}

// For an operand that it has not made itself. It refuses another micro-batch's result that a plain
// loop could not have given it.
void Member::note_place_in_graph(const at::Tensor& tensor) {
  const c10::StorageImpl* const storage = plain_storage_of(tensor);
  if (profiler_.has_made(storage)) return;
  const bool has_graph = !is_in_backward() && !tensor.is_leaf() &&
                         tensor.grad_fn()->thread_id() != at::RecordFunction::currentThreadId();
  for (const auto& other : group_.members) {
    // In a plain loop, a later one would not have begun.
    const bool is_foreign =
        has_graph ? !other->has_ended_ && other->profiler_.has_made(storage)
                  : other->index_ > index_ && other->profiler_.is_from_weights(storage);
    TORCH_CHECK(!is_foreign, "spillway: micro-batch ", index_, " uses a result of micro-batch ",
                other->index_,
                ", which it takes turns with. They share a variable or a list, as when a hook ",
                "collects outputs; give each micro-batch its own, or run them in a plain loop");
  }
  // The nodes of a graph that was made elsewhere are locked while they run, and lead to parameters
  // that this one has not been seen to use.
  if (has_graph) return go_on_alone();
  if (!is_in_backward() && tensor.is_leaf()) {
    if ((tensor.requires_grad() || is_tagged(tensor)) && !tensor.is_view())
      group_.process.note_parameter(tensor);
  }
}

void Member::go_on_alone() {
  wait_for_earlier([](const Member& /*other*/) { return false; });
  hold_to_end_ = hold_;
}

void Member::draw_from(const at::Generator& generator) {
  const auto key = reinterpret_cast<SharedKey>(generator.unsafeGetGeneratorImpl());
  entry_for(key, [&] {
    return AddressPin(c10::weak_intrusive_ptr<c10::GeneratorImpl>(generator.getIntrusivePtr()));
  });
  access(key, /*writes=*/true, [] { return "a generator"; });
}

void Member::wait_for_earlier(absl::FunctionRef<bool(const Member&)> is_done) {
  const auto stop_waiting = c10::make_scope_exit([this] { may_go_on_ = nullptr; });
  may_go_on_ = [this, &is_done] {
    return std::ranges::all_of(group_.members, [&](const auto& other) {
      return other->index_ >= index_ || other->has_ended_ || is_done(*other);
    });
  };
  while (!may_go_on_()) yield();
}

// A key that has no entry yet gets one without a pin.
void Member::access(SharedKey key, bool writes, absl::FunctionRef<std::string()> name) {
  const bool is_gradient = accesses_.entries[key].is_gradient;
  ChangeOrder& order = group_.order;
  if (writes) order.note_change(key);
  if (order.may_change(key) && group_.members.size() > 1) {
    wait_for_earlier(
        [&](const Member& other) { return order.is_done(other.accesses_, key, is_gradient); });

    for (const auto& other : group_.members) {
      const Accesses::Entry* const theirs = other->accesses_.find(key);
      if (other->index_ <= index_ || theirs == nullptr || theirs->count == 0) continue;
      if (!writes && !theirs->wrote) continue;
      // If both change it, as with a total or running statistics, only the order of that differs.
      const Accesses::Entry& own = accesses_.entries.at(key);
      const bool is_misread = !is_gradient && theirs->wrote != (writes || own.wrote);
      if (is_misread) order.wait_for_ends(key, own.pin);
      group_.has_misread |= is_misread;
      TORCH_CHECK(!is_misread, "spillway: micro-batches ", index_, " and ", other->index_,
                  " have read and changed ", name(), " in another order than a plain loop would, ",
                  "since their work has changed. Call zero_grad and repeat the call; they wait ",
                  "for each other there from now on");
      if (order.note_surprise(key) && !std::exchange(group_.has_warned, true)) {
        notice("interleaved micro-batches have changed " + name() +
               " in another order than a plain loop would, since their work has changed. From the "
               "next call on they wait for each other there");
      }
    }
  }
  count(accesses_.entries.at(key)).wrote |= writes;
}

Accesses::Entry& Member::count(Accesses::Entry& entry) const {
  entry.last_point = profiler_.points();
  if (entry.count++ == 0) entry.first_point = entry.last_point;
  return entry;
}

// Uses that share autocast's cached copy sum their gradients in its dtype. The cache does not
// outlast a turn, so they have to be in one.
void Member::note_parameter(const at::Tensor& parameter, bool may_be_cast) {
  const auto pin = [&] { return pin_of_tensor(parameter); };
  if (may_be_cast) count(entry_for(cast_key(parameter), pin)).is_bound = true;
  // The leaves that first appear in backward are the inputs of a recomputation.
  if (is_in_backward()) return;
  entry_for(gradient_key(parameter), pin).is_gradient = true;
  has_used_parameters_ = true;
}

// The hook comes first, so that a micro-batch waits before anything has been added.
void Member::watch_gradient(const at::Tensor& parameter) const {
  if (accesses_.find(gradient_key(parameter)) == nullptr) return;
  const auto node = autograd::impl::try_get_grad_accumulator(parameter);
  if (!node) return;
  auto& hooks = node->pre_hooks();
  if (!hooks.empty() && dynamic_cast<BeforeGradient*>(hooks[0].get()) != nullptr) return;
  hooks.insert(hooks.begin(),
               std::make_unique<BeforeGradient>(static_cast<autograd::AccumulateGrad&>(*node)));
}

void Member::before_adding_to_gradient(const at::Tensor& parameter) {
  if (!watched_) return;
  entry_for(gradient_key(parameter), [&] { return pin_of_tensor(parameter); }).is_gradient = true;
  access(gradient_key(parameter), /*writes=*/true,
         [&] { return "the gradient of " + describe_shared(parameter); });
}

// From now on, whoever uses the tensor that has the gradient touches what autograd changes.
void Member::note_arrived() {
  if (!arrived_.defined()) return;
  const at::Tensor parameter = std::exchange(arrived_, {});
  const at::Tensor& gradient = parameter.grad();
  if (const c10::StorageImpl* const storage = plain_storage_of(gradient))
    group_.gradients.try_emplace(storage, gradient_key(parameter), pin_of_storage(gradient));
}

// Having used the old value counts as having touched the thing itself.
void Member::before_change(uint64_t key, const at::Tensor& replaces) {
  if (!watched_) return;
  access(key, /*writes=*/true, [] { return "an attribute of a module"; });
  const c10::StorageImpl* const storage = plain_storage_of(replaces);
  const Accesses::Entry* const old =
      storage != nullptr ? accesses_.find(reinterpret_cast<SharedKey>(storage)) : nullptr;
  Accesses::Entry& own = accesses_.entries.at(key);
  if (old != nullptr) own.first_point = std::min(own.first_point, old->first_point);
}

// Between two accesses to a thing that changes, the next micro-batch could only wait.
std::optional<MicroBatchProfile> Member::end(bool succeeded) {
  has_ended_ = true;
  note_arrived();
  if (!succeeded || !watched_) return std::nullopt;
  group_.order.learn(accesses_);
  std::vector<std::pair<size_t, size_t>> ranges;
  for (const auto& [key, entry] : accesses_.entries) {
    if (!entry.pin.has_expired() && (entry.is_bound || group_.order.has_changed(key)))
      ranges.emplace_back(entry.first_point, entry.last_point);
  }
  profiler_.close(ranges);
  if (first_weights_ == nullptr) return std::nullopt;
  return std::move(profiler_.profile);
}

}  // namespace spillway::libtorch
