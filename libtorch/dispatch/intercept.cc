#include "libtorch/dispatch/intercept.h"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>

#include "libtorch/autograd/dequantized.h"
#include "libtorch/autograd/gradient_hook.h"
#include "libtorch/autograd/journal.h"
#include "libtorch/dispatch/collective_ops.h"
#include "libtorch/dispatch/op_rules.h"
#include "libtorch/dispatch/recurrent.h"
#include "libtorch/dispatch/streamed_step.h"
#include "libtorch/storage/assignment.h"
#include "libtorch/storage/building.h"
#include "libtorch/storage/gradients.h"
#include "libtorch/storage/micro_batch.h"
#include "libtorch/storage/ordinary.h"
#include "libtorch/tiling/tiled_autograd.h"
#include "libtorch/tiling/tiled_operands.h"

namespace spillway::libtorch {
namespace {

// Smaller casts, such as those of biases, cost more to manage than they hold.
constexpr size_t kMinCastBytes = Bytes::kib(1).count();

// The casts of weights that autocast has made for the operation that this thread is within. Null
// outside one.
thread_local std::vector<std::pair<c10::Storage, ManagedStorage*>>* fresh_casts = nullptr;

// A fused optimizer leaves the lists empty that it does not use.
bool is_splittable(c10::ArrayRef<c10::IValue> arguments) {
  const size_t count = arguments[0].isList() ? arguments[0].toListRef().size() : 0;
  const auto fits = [&](const c10::IValue& value) {
    return !value.isList() || value.toListRef().size() == count || value.toListRef().empty();
  };
  return count > 1 && std::ranges::all_of(arguments, fits);
}

void call_per_tensor(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const torch::jit::Stack arguments = torch::jit::pop(stack, op.schema().arguments().size());
  c10::List<at::Tensor> results;
  for (size_t i = 0; i < arguments[0].toListRef().size(); ++i) {
    torch::jit::Stack single = arguments;
    for (c10::IValue& value : single) {
      if (!value.isList() || value.toListRef().empty()) continue;
      c10::impl::GenericList one(value.toList().elementType());
      one.push_back(value.toListRef()[i]);
      value = one;
    }
    op.callBoxed(single);
    if (!single.empty()) results.append(single[0].toTensorList());
  }
  if (!op.schema().returns().empty()) stack.emplace_back(std::move(results));
}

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
    if (!schema_.is_mutable()) return dispatch(outermost);
    absl::InlinedVector<std::pair<at::Tensor, Layout>, 1> written;
    each_written([&](const at::Tensor& value) {
      if (is_tagged(value) && ManagedStorage::of(value) != nullptr)
        written.emplace_back(value, Layout(value));
    });
    try {
      dispatch(outermost);
    } catch (const c10::Error&) {
      for (const auto& [value, before] : written) refuse_if_grown(value, before);
      throw;
    }
  }

 private:
  using Storages = absl::InlinedVector<const c10::StorageImpl*, 4>;

  // LibTorch gives a tensor its new sizes before it finds that the storage cannot grow. They would
  // reach into the memory of other tensors.
  void refuse_if_grown(const at::Tensor& value, const Layout& before) const {
    const ManagedStorage* const storage = ManagedStorage::of(value);
    const Layout asked(value);
    if (storage == nullptr || (asked.offset + asked.span()) * value.itemsize() <= storage->bytes())
      return;
    value.unsafeGetTensorImpl()->set_sizes_and_strides(before.sizes, before.strides, before.offset);
    TORCH_CHECK(false, "spillway: ", schema_.name(), " cannot resize ", storage->name(), " to ",
                c10::IntArrayRef(asked.sizes),
                ", since an offloaded tensor cannot grow in place; make a new one");
  }

  void dispatch(bool outermost) {
    Journal* const journal = Journal::current();
    if (journal != nullptr) prepare_journal(*journal);
    if (rule_.kind == OpKind::kAssign) return run_assignment();
    absl::InlinedVector<GradientHook::NodePtr, 2> hooked;
    each_value([&](const at::Tensor& value) {
      if (!is_tagged(value)) return;
      if (auto node = GradientHook::attach(value)) hooked.push_back(std::move(node));
    });
    if (rule_.kind == OpKind::kShapeOnly) return run_kernel();
    // Its caller would go on to compare addresses. The weights are flattened when they are used.
    if (rule_.kind == OpKind::kUseCudnn && outermost && is_tagged(tensor(0))) {
      finish_with(torch::jit::Stack{false});
      return;
    }
    if (is_set_to_tensor()) keep_managed(tensor(0), tensor(1));
    // Its storage may yet move into the store.
    if (is_set_to_tensor() && is_tagged(tensor(1))) tag(tensor(0));
    survey(outermost);
    const Storages given = journal != nullptr ? storages() : Storages();
    auto recipe =
        touches_managed_ && rule_.repeatable ? Dequantized::result_of(op_, values()) : nullptr;

    if (touches_managed_ && (schema_.is_mutable() || rule_.kind == OpKind::kCollective)) {
      run_writing(outermost);
    } else if ((outermost || !try_rearranging()) && !run_specially()) {
      run_whole();
    }

    if (recipe) Dequantized::note(std::move(recipe), tensor(0));
    if (journal != nullptr)
      each_new(given, [&](const at::Tensor& result) { journal->note_made(result); });
    if (outermost && weights_ && !schema_.is_mutable() && !values().empty() &&
        values()[0].isTensor()) {
      weights_->graphs.mark(tensor(0));
    }
  }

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

  bool is_set_to_tensor() const {
    return schema_.name() == "aten::set_" && values().size() > 1 && values()[1].isTensor();
  }

  void prepare_journal(Journal& journal) const {
    for (const c10::IValue& value : values()) journal.note_argument(value);
    const bool reshapes = schema_.is_mutable() &&
                          (rule_.kind == OpKind::kShapeOnly || schema_.name() == "aten::set_");
    if (reshapes || rule_.kind == OpKind::kAssign) return journal.before_assignment(tensor(0));
    each_written([&](const at::Tensor& value) { journal.before_write(value); });
  }

  void survey(bool outermost) {
    each_value([&](const at::Tensor& value) {
      ManagedStorage* const storage = is_tagged(value) ? ManagedStorage::of(value) : nullptr;
      touches_managed_ |= storage != nullptr || Dequantized::of(value);
      if (storage == nullptr) return;
      // The alias that kept it out of the store may be gone. Ranks move what they share together.
      if (storage->mirrored() && outermost && !storage->shared() && value.numel() > 0 &&
          !is_set_to_tensor())
        storage->try_take_over();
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

  bool try_rearranging() {
    return weights_ && rule_.in_tiles == &copy_in_tiles && schema_.name() == "aten::clone" &&
           finish_with(rearrange_weights({op_, values()}));
  }

  void run_writing(bool outermost) {
    each_written(&Dequantized::forget);
    Building* const building = Building::current();
    const DifferingWrites differing(building != nullptr ? DifferingWrites::kAlways
                                    : rule_.replaces    ? DifferingWrites::kUntilBackward
                                                        : DifferingWrites::kNever);
    // A fill that was put off is not needed if this replaces every value, unless it fails.
    const at::Tensor self = values()[0].isTensor() ? tensor(0) : at::Tensor();
    const ManagedStorage* const storage = stored(self);
    const bool overwrites =
        storage != nullptr && rule_.replaces && !has_out(schema_) && covers_storage(self) &&
        std::ranges::count(storages(), self.storage().unsafeGetStorageImpl()) == 1;
    const auto fill = overwrites ? storage->take_fill() : nullptr;
    const std::shared_ptr<Runtime> ranks =
        storage != nullptr && storage->shared() ? storage->runtime() : nullptr;
    try {
      if (!run_specially()) run_whole();
    } catch (...) {
      if (fill) storage->defer(fill);
      throw;
    }
    // Ranks compare what they wrote as their leases end, where nothing can be thrown.
    if (ranks && outermost) check(ranks->engine.reserve());
  }

  // The ways that lease no whole tensor. False if none applies.
  bool run_specially() {
    Building* const building = Building::current();
    if (building != nullptr && !building->initializes() && is_random_fill(op_) &&
        building->defer(op_, values())) {
      return finish_with_self();
    }
    const bool adds =
        rule_.kind == OpKind::kAccumulate && values()[2].isInt() && values()[2].toInt() == 1;
    if (adds &&
        try_accumulate(tensor(0), tensor(1), GradientHook::is_incoming_and_unshared(tensor(1))))
      return finish_with_self();
    if (rule_.kind == OpKind::kZero && try_zero(tensor(0))) return finish_with_self();
    if (rule_.kind == OpKind::kFactory) return make_large(building);
    if (rule_.on_gradients != nullptr && finish_with(rule_.on_gradients({op_, values()})))
      return true;
    if (weights_ && rule_.on_weights != nullptr && finish_with(rule_.on_weights({op_, values()})))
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
    keep_managed(tensor(0), tensor(1));
    run_kernel();
  }

  bool run_in_tiles() {
    if (rule_.in_tiles != nullptr && finish_with(rule_.in_tiles({op_, values()}))) return true;
    return rule_.functional &&
           finish_with(write_result_in_tiles({op_, values()}, *rule_.functional));
  }

  bool make_large(Building* building) {
    if (building != nullptr) {
      const bool made = finish_with(
          make_in_store({op_, values()}, building->runtime(), Role::kParameter,
                        [&](c10::IntArrayRef sizes) { return building->name_for(sizes); }));
      if (made) building->note_made(tensor(0));
      return made;
    }
    if (const StreamedStep* const step = StreamedStep::current(); step && touches_managed_) {
      return finish_with(
          make_in_store({op_, values()}, step->runtime(), Role::kOptimizerState,
                        [&](c10::IntArrayRef sizes) { return step->name_for(sizes); }));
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
        return is_splittable(values()) ? call_per_tensor(op_, stack_) : run_leased();
      case OpKind::kCollective:
        return run_collective();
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

  // An operation gets a copy of each small part of a tiled tensor. Returns the parts that it
  // writes, each with its copy.
  std::vector<std::pair<at::Tensor, at::Tensor>> copy_out_small_views() {
    std::vector<std::pair<at::Tensor, at::Tensor>> written;
    const bool copies_written =
        rule_.kind != OpKind::kCollective && !is_recorded(Invocation{op_, values()}.tensors());
    for (size_t i = 0; i < values().size(); ++i) {
      const bool writes = access_of(schema_, i, values()) != Access::kRead;
      const auto copy_of = [&](const at::Tensor& view) {
        if (!is_small_view(view) || (writes && !copies_written)) return view;
        return writes ? written.emplace_back(view, view.clone()).second : view.clone();
      };
      c10::IValue& value = stack_[base_ + i];
      if (value.isTensor()) value = copy_of(value.toTensor());
      if (!value.isTensorList()) continue;
      std::vector<at::Tensor> tensors = value.toTensorVector();
      std::ranges::transform(tensors, tensors.begin(), copy_of);
      value = tensors;
    }
    return written;
  }

  void copy_back(const at::Tensor& view, const at::Tensor& copy) {
    const c10::NoGradGuard no_grad;
    view.copy_(copy);
    for (c10::IValue& result : std::span(stack_).subspan(base_)) {
      if (result.isTensor() && result.toTensor().is_same(copy)) result = view;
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
    if (!touches_tiled_ || schema_.name() == "aten::set_") return run_with_lease();
    const auto written = copy_out_small_views();
    run_with_lease();
    for (const auto& [view, copy] : written) copy_back(view, copy);
  }

  void run_with_lease() {
    std::optional<StorageLease> lease(std::in_place);
    try {
      lease_arguments(*lease);
    } catch (const c10::OutOfMemoryError& error) {
      lease.reset();
      return finish_collectives() ? run_with_lease() : run_without_room(error);
    }
    // The host's memory is pinned, so such a copy would really go on after the lease has ended.
    // Within a step, its result might move into the store before it has arrived.
    if (lease->holds_host_memory() || StepScope::current() != nullptr) {
      if (const auto index = schema_.argumentIndexWithName("non_blocking"))
        stack_[base_ + *index] = false;
    }
    run_kernel();
  }

  // Tensors that fit one by one may not fit together.
  void run_without_room(const c10::OutOfMemoryError& error) {
    const bool by_elements = rule_.in_tiles == &map_in_tiles || rule_.in_tiles == &copy_in_tiles;
    if (by_elements && run_in_tiles()) return;
    if (rule_.decomposes && rule_.in_tiles == nullptr) {
      try {
        return op_.redispatchBoxed(keys_, &stack_);
      } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): the caller knows
                                                // this name better.
      } catch (const c10::Error& other) {
        // One of its parts may have wanted a raw pointer. The subclasses are for wrong arguments.
        if (typeid(other) != typeid(c10::Error)) throw;
        refuse(error, ". In parts it fails too: " + message_of(other));
      }
    }
    refuse(error);
  }

  [[noreturn]] void refuse(const c10::OutOfMemoryError& error, const std::string& more = "") const {
    const char* const why = !touches_tiled_             ? ""
                            : rule_.in_tiles == nullptr ? " cannot go by tiles"
                                                        : " cannot go by tiles in this form";
    TORCH_CHECK_WITH(OutOfMemoryError, false, "spillway: ", schema_.name(), why, ": ",
                     message_of(error), more);
  }

  void run_collective() {
    each_value(&StreamedStep::expose);
    if (!touches_managed_) return run_kernel();
    if (touches_tiled_) copy_out_small_views();
    auto lease = std::make_unique<StorageLease>();
    try {
      lease_arguments(*lease);
    } catch (const c10::OutOfMemoryError& error) {
      lease.reset();
      return finish_collectives() ? run_collective() : refuse(error);
    }
    run_kernel();
    const std::string& name = schema_.name();
    if (!schema_.returns().empty() && stack_.back().isCustomClass()) {
      hold_until_done(stack_.back(), std::move(lease),
                      /*between_two=*/name == "c10d::send" || name.starts_with("c10d::recv"));
    }
  }

  // Nothing below is intercepted.
  void run_kernel() {
    Building* const building = Building::current();
    StreamedStep* const step = StreamedStep::current();
    const bool watches = building != nullptr || step != nullptr;
    const Storages given = watches ? storages() : Storages();
    std::vector<at::Tensor> read;
    if (watches && (rule_.kind == OpKind::kLease || (step && rule_.kind == OpKind::kConvert)))
      read = Invocation{op_, values()}.tensors();
    {
      const c10::impl::ExcludeDispatchKeyGuard below(kKey);
      op_.redispatchBoxed(keys_, &stack_);
    }
    for (const at::Tensor& value : read) page_out_if_borrowed(value);
    // `set_` makes an alias without inheriting the tag.
    each_value([](const at::Tensor& result) {
      if (!is_tagged(result) && ManagedStorage::of(result) != nullptr) tag(result);
    });
    if (!watches) return;
    // A sparse tensor may be made of the arguments, and its kernels read those by their pointers.
    each_value([&](const at::Tensor& result) {
      if (step == nullptr || result.has_storage()) return;
      for (const c10::StorageImpl* const storage : given) step->keep_in_place(storage);
    });
    each_new(given, [&](const at::Tensor& result) {
      if (is_tagged(result) || result.storage().use_count() != 1) return;
      building != nullptr ? building->note_made(result) : step->note_made(result);
    });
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
  const Rule& rule_;
  bool touches_managed_ = false;
  bool touches_tiled_ = false;
  std::shared_ptr<Runtime> weights_;  // that of the first managed weight among the arguments
};

// The calls that this thread is within.
thread_local int depth = 0;

// False if the operation has to run now.
bool run_in_step(StreamedStep& step, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 torch::jit::Stack& stack) {
  const size_t count = op.schema().arguments().size();
  const Invocation call{op, torch::jit::last(stack, count)};
  if (rule_for(op).kind == OpKind::kPerTensor && is_splittable(call.arguments) &&
      std::ranges::any_of(call.tensors(), is_tagged)) {
    call_per_tensor(op, stack);
    return true;
  }
  Results results = step.before(call, keys);
  if (!results) return false;
  torch::jit::drop(stack, count);
  std::ranges::move(*results, std::back_inserter(stack));
  return true;
}

void run_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  StreamedStep::Uses uses;
  if (depth == 0 && StepListing::any_on_other_threads()) {
    const Invocation call{op, torch::jit::last(stack, op.schema().arguments().size())};
    uses = StreamedStep::catch_up(call.tensors());
  }
  const StepScope::Busy busy;
  StreamedStep* const step = StreamedStep::current();
  if (step != nullptr && depth == 0 && run_in_step(*step, op, keys, stack)) return;
  // Not inside a composite, which may still be filling a tensor that it made.
  if (Building* const building = Building::current(); building != nullptr && depth == 0) {
    building->move_older();
  }
  ++depth;
  const auto leave = c10::make_scope_exit([] { --depth; });
  Call(op, keys, stack).run(depth == 1);
}

// A micro-batch has all operations sent here. Each then goes the way that it would have gone.
void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  MicroBatch* const batch = depth == 0 ? MicroBatch::current() : nullptr;
  if (batch == nullptr) return run_call(op, keys, *stack);
  batch->run_operation(op, *stack, [&](bool any_tagged) {
    if (Journal::current() != nullptr || Building::current() != nullptr)
      return run_call(op, keys, *stack);
    const auto restore =
        c10::make_scope_exit([was_included = c10::impl::tls_is_dispatch_key_included(kKey)] {
          c10::impl::tls_set_dispatch_key_included(kKey, was_included);
        });
    c10::impl::tls_set_dispatch_key_included(kKey, false);
    if (any_tagged) return run_call(op, keys, *stack);
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  });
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
