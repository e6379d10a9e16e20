#include "libtorch/intercept.h"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>

#include "libtorch/building.h"
#include "libtorch/catcher.h"
#include "libtorch/gradients.h"
#include "libtorch/journal.h"
#include "libtorch/op_rules.h"
#include "libtorch/ordinary.h"
#include "libtorch/placement.h"
#include "libtorch/recurrent.h"

namespace spillway::libtorch {
namespace {

template <typename Visit>
void each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) each_tensor(element, visit);
  }
}

// Smaller casts, such as those of biases, cost more to manage than they hold.
constexpr size_t kMinCastBytes = Bytes::kib(1).count();

// The casts of weights that autocast has made for the operation that this thread is within. Null
// outside one.
thread_local std::vector<std::pair<c10::Storage, ManagedStorage*>>* fresh_casts = nullptr;

// One call of an operation. Its arguments are on top of the stack, and are replaced by its results.
class Call {
 public:
  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack)
      : op_(op),
        schema_(op.schema()),
        keys_(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey)),
        stack_(stack),
        base_(stack.size() - schema_.arguments().size()),
        rule_(rule_for(op)) {}

  // `outermost` is false for what a composite or a tiled operation calls.
  void run(bool outermost) {
    if (rule_.kind == OpKind::kAssign) return run_assignment();
    each_value([](const at::Tensor& value) {
      if (is_tagged(value)) GradientCatcher::note_use(value);
    });
    if (rule_.kind == OpKind::kShapeOnly) return run_kernel();
    // Its caller would go on to compare addresses. The weights are flattened when they are used.
    if (rule_.kind == OpKind::kUseCudnn && outermost && is_tagged(tensor(0))) {
      finish_with(torch::jit::Stack{false});
      return;
    }
    survey();
    Journal* const journal = Journal::current();
    const Storages given = journal != nullptr ? storages() : Storages();
    if (journal != nullptr)
      each_written([&](const at::Tensor& value) { journal->before_write(value); });

    if (!run_specially()) run_whole();

    if (journal != nullptr)
      each_new(given, [&](const at::Tensor& result) { journal->note_made(result); });
    if (outermost && weights_ && !schema_.is_mutable() && !values().empty() &&
        values()[0].isTensor()) {
      weights_->graphs.mark(tensor(0));
    }
  }

 private:
  using Storages = absl::InlinedVector<const c10::StorageImpl*, 4>;

  c10::ArrayRef<c10::IValue> values() const { return c10::ArrayRef(stack_).slice(base_); }
  const at::Tensor& tensor(size_t index) const { return values()[index].toTensor(); }
  template <typename Visit>
  void each_value(const Visit& visit) const {
    for (const c10::IValue& value : values()) each_tensor(value, visit);
  }

  template <typename Visit>
  void each_written(const Visit& visit) const {
    for (size_t i = 0; i < values().size(); ++i) {
      if (access_of(schema_, i, values()) != Access::kRead) each_tensor(values()[i], visit);
    }
  }

  Storages storages() const {
    Storages all;
    each_value([&](const at::Tensor& value) {
      if (value.has_storage()) all.push_back(value.storage().unsafeGetStorageImpl());
    });
    return all;
  }

  // The results whose storage is none of those.
  template <typename Visit>
  void each_new(const Storages& given, const Visit& visit) const {
    each_value([&](const at::Tensor& result) {
      if (result.has_storage() &&
          std::ranges::find(given, result.storage().unsafeGetStorageImpl()) == given.end()) {
        visit(result);
      }
    });
  }

  void survey() {
    each_value([&](const at::Tensor& value) {
      const ManagedStorage* const storage = is_tagged(value) ? ManagedStorage::of(value) : nullptr;
      if (storage == nullptr) return;
      touches_managed_ = true;
      touches_tiled_ |= storage->tiled();
      if (weights_ || storage->role() != Role::kParameter) return;
      weights_ = storage->runtime();
      weights_->note_use(storage->name());
    });
  }

  // False if there are none.
  bool finish_with(Results results) {
    if (!results) return false;
    stack_.resize(base_);
    std::ranges::move(*results, std::back_inserter(stack_));
    return true;
  }
  bool finish_with_self() { return finish_with(torch::jit::Stack{tensor(0)}); }

  // The ways that lease no whole tensor. False if none applies.
  bool run_specially() {
    Building* const building = Building::current();
    if (building != nullptr && !building->initializes() && is_random_fill(op_)) {
      building->leave_blank(tensor(0));
      return finish_with_self();
    }
    const bool adds =
        rule_.kind == OpKind::kAccumulate && values()[2].isInt() && values()[2].toInt() == 1;
    if (adds && try_accumulate(tensor(0), tensor(1))) return finish_with_self();
    if (rule_.kind == OpKind::kZero && try_zero(tensor(0))) return finish_with_self();
    if (rule_.kind == OpKind::kFactory) return make_large(building);
    if (rule_.on_gradients != nullptr && finish_with(rule_.on_gradients({op_, values()})))
      return true;
    return (touches_tiled_ || is_too_large_for_card()) && run_in_tiles();
  }

  bool is_too_large_for_card() const {
    if (rule_.kind == OpKind::kRecurrent)
      return tensor(0).is_cuda() && has_too_many_weights({op_, values()});
    return rule_.kind == OpKind::kConvert && touches_managed_ &&
           outgrows_its_device({op_, values()});
  }

  void run_assignment() {
    const at::Tensor& values = tensor(1);
    if (Building::current() == nullptr) keep_managed(tensor(0), values);
    run_kernel();
  }

  bool run_in_tiles() {
    return rule_.in_tiles != nullptr && finish_with(rule_.in_tiles({op_, values()}));
  }

  bool make_large(Building* building) {
    if (building != nullptr) {
      return finish_with(
          make_in_store({op_, values()}, building->runtime(), Role::kParameter,
                        [&](c10::IntArrayRef sizes) { return building->name_for(sizes); }));
    }
    const ManagedStorage* const like = touches_tiled_ ? tiled(tensor(0)) : nullptr;
    return like != nullptr &&
           finish_with(make_in_store(
               {op_, values()}, like->runtime(), like->role(),
               [&](c10::IntArrayRef /*sizes*/) { return "a tensor like " + like->name(); }));
  }

  void run_whole() {
    // On a GPU it compares its weights' addresses before it calls anything.
    StorageLease recurrent_weights;
    if (rule_.kind == OpKind::kRecurrent && tensor(0).is_cuda()) {
      flatten_weights({op_, values()});
      lease_arguments(recurrent_weights);
    }
    if (touches_managed_ && keys_.has_any(c10::autocast_dispatch_keyset) &&
        schema_.name().starts_with("aten::")) {
      return run_autocast();
    }
    switch (rule_.kind) {
      case OpKind::kFactory:
        return run_kernel();
      case OpKind::kComposite:
      case OpKind::kRecurrent:
      case OpKind::kUseCudnn:
        return run_composite();
      case OpKind::kPerTensor:
        return splittable() ? run_per_tensor() : run_leased();
      case OpKind::kGather:
        return run_gather();
      case OpKind::kConvert:
        return fresh_casts != nullptr && weights_ ? run_cast() : run_leased();
      default:
        return run_leased();
    }
  }

  // Autocast's kernel casts the arguments and calls the operation again. Both come back here.
  void run_autocast() {
    std::remove_pointer_t<decltype(fresh_casts)> casts;
    const auto leave = c10::make_scope_exit([&casts, outer = std::exchange(fresh_casts, &casts)] {
      fresh_casts = outer;
      for (const auto& [storage, cast] : casts) cast->close();
    });
    op_.redispatchBoxed(keys_, &stack_);
  }

  void run_cast() {
    const at::Tensor source = tensor(0);
    run_leased();
    const at::Tensor& cast = tensor(0);
    if (cast.nbytes() < kMinCastBytes || cast.device() != source.device() ||
        stored(source) == nullptr || ManagedStorage::of(cast) != nullptr) {
      return;
    }
    fresh_casts->emplace_back(cast.storage(), &ManagedStorage::enrol_cast(cast, source));
  }

  // An operation that only reads a small part of a tiled tensor gets a copy of that part.
  void copy_out_small_views() {
    const auto copy_of = [](const at::Tensor& view) {
      const ManagedStorage* const storage = tiled(view);
      const bool small = storage != nullptr && view.nbytes() < view.storage().nbytes() &&
                         view.nbytes() <= storage->tiles().stored_above_bytes;
      return small ? view.clone() : view;
    };
    for (size_t i = 0; i < values().size(); ++i) {
      c10::IValue& value = stack_[base_ + i];
      if (access_of(schema_, i, values()) != Access::kRead) continue;
      if (value.isTensor()) value = copy_of(value.toTensor());
      if (!value.isTensorList()) continue;
      std::vector<at::Tensor> tensors = value.toTensorVector();
      std::ranges::transform(tensors, tensors.begin(), copy_of);
      value = tensors;
    }
  }

  void lease_arguments(StorageLease& lease) const {
    const auto arguments = values();
    for (size_t i = 0; i < arguments.size(); ++i) {
      each_tensor(arguments[i], [&](const at::Tensor& value) {
        if (is_tagged(value)) lease.want(value, access_of(schema_, i, arguments));
      });
    }
    lease.acquire();
  }

  void run_composite() { touches_managed_ ? op_.redispatchBoxed(keys_, &stack_) : run_kernel(); }

  void run_leased() {
    if (touches_tiled_ && schema_.name() != "aten::set_") copy_out_small_views();
    StorageLease lease;
    try {
      lease_arguments(lease);
    } catch (const c10::OutOfMemoryError& error) {
      // Tensors that fit one by one may not fit together.
      const bool by_elements = rule_.in_tiles == &map_in_tiles || rule_.in_tiles == &copy_in_tiles;
      if (by_elements && run_in_tiles()) return;
      const char* const why = !touches_tiled_             ? ""
                              : rule_.in_tiles == nullptr ? " cannot go by tiles"
                                                          : " cannot go by tiles in this form";
      TORCH_CHECK_WITH(OutOfMemoryError, false, "spillway: ", schema_.name(), why, ": ",
                       message_of(error));
    }
    // The host's memory is pinned, so such a copy would really go on after the lease has ended.
    if (lease.holds_host_memory()) {
      if (const auto index = schema_.argumentIndexWithName("non_blocking"))
        stack_[base_ + *index] = false;
    }
    run_kernel();
  }

  // Nothing below is intercepted.
  void run_kernel() {
    Building* const building = Building::current();
    const Storages given = building != nullptr ? storages() : Storages();
    std::vector<at::Tensor> read;
    if (building != nullptr && rule_.kind == OpKind::kLease) {
      each_value([&](const at::Tensor& value) { read.push_back(value); });
    }
    {
      const c10::impl::ExcludeDispatchKeyGuard below(kKey);
      op_.redispatchBoxed(keys_, &stack_);
    }
    for (const at::Tensor& value : read) page_out_if_borrowed(value);
    // `set_` makes an alias without inheriting the tag.
    each_value([](const at::Tensor& result) {
      if (!is_tagged(result) && ManagedStorage::of(result) != nullptr) tag(result);
    });
    if (building == nullptr) return;
    each_new(given, [&](const at::Tensor& result) {
      if (!is_tagged(result) && result.storage().use_count() == 1) building->note_made(result);
    });
  }

  bool splittable() const {
    const size_t count = values()[0].toListRef().size();
    return count > 1 && std::ranges::all_of(values(), [&](const c10::IValue& value) {
             return !value.isList() || value.toListRef().size() == count;
           });
  }

  void run_per_tensor() {
    const torch::jit::Stack arguments = values().vec();
    c10::List<at::Tensor> results;
    for (size_t i = 0; i < arguments[0].toListRef().size(); ++i) {
      torch::jit::Stack single = arguments;
      for (c10::IValue& value : single) {
        if (!value.isList()) continue;
        c10::impl::GenericList one(value.toList().elementType());
        one.push_back(value.toListRef()[i]);
        value = one;
      }
      op_.callBoxed(single);
      if (!single.empty()) results.append(single[0].toTensorList());
    }
    stack_.resize(base_);
    if (!schema_.returns().empty()) stack_.emplace_back(std::move(results));
  }

  // The result is as large as the inputs together, so copying them one by one at most doubles it.
  void run_gather() {
    if (touches_tiled_) copy_out_small_views();
    StorageLease lease;
    try {
      lease_arguments(lease);
    } catch (const c10::OutOfMemoryError&) {
      c10::List<at::Tensor> copies;
      each_tensor(values()[0], [&](const at::Tensor& input) { copies.push_back(input.clone()); });
      stack_[base_] = copies;
      return run_leased();
    }
    run_kernel();
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const c10::DispatchKeySet keys_;
  torch::jit::Stack& stack_;
  const size_t base_;
  const Rule rule_;
  bool touches_managed_ = false;
  bool touches_tiled_ = false;
  std::shared_ptr<Runtime> weights_;  // that of the first managed weight among the arguments
};

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  // Not inside a composite, which may still be filling a tensor that it made.
  static thread_local int depth = 0;
  if (Building* const building = Building::current(); building != nullptr && depth == 0) {
    building->move_older();
  }
  ++depth;
  const auto leave = c10::make_scope_exit([] { --depth; });
  Call(op, keys, *stack).run(depth == 1);
}

}  // namespace

void install_interceptor() {
  // Never destroyed, since tagged tensors in static variables may outlive anything.
  [[maybe_unused]] static const auto* const library = [] {
    TORCH_CHECK(!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kKey),
                "spillway: another library (torchdistx, or a second copy of Spillway) has taken ",
                "the dispatch key ", kKey, "; a process can load only one of them");
    auto* fallback = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    fallback->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
    return fallback;
  }();
}

}  // namespace spillway::libtorch
