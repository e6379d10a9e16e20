#include "libtorch/intercept.h"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>

#include "libtorch/building.h"
#include "libtorch/gradients.h"
#include "libtorch/internals.h"
#include "libtorch/op_rules.h"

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

// One call of an operation. Its arguments are on top of the stack, and are replaced by its results.
class Call {
 public:
  Call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack)
      : op_(op),
        schema_(op.schema()),
        keys_(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey)),
        stack_(stack),
        base_(stack.size() - schema_.arguments().size()) {}

  void run() {
    switch (kind_of(op_)) {
      case OpKind::kShapeOnly:
        return run_kernel();
      case OpKind::kComposite:
        return run_composite();
      case OpKind::kRecurrent:
        return run_recurrent();
      case OpKind::kPerTensor:
        return splittable() ? run_per_tensor() : run_leased();
      case OpKind::kGather:
        return run_gather();
      case OpKind::kAccumulate:
        return return_self_if(unit_alpha() && try_accumulate(tensor(0), tensor(1)));
      case OpKind::kZero:
        return return_self_if(try_zero(tensor(0)));
      case OpKind::kLease:
        return run_leased();
    }
  }

 private:
  c10::ArrayRef<c10::IValue> values() const { return c10::ArrayRef(stack_).slice(base_); }
  const at::Tensor& tensor(size_t index) const { return values()[index].toTensor(); }
  template <typename Visit>
  void each_value(const Visit& visit) const {
    for (const c10::IValue& value : values()) each_tensor(value, visit);
  }

  bool touches_managed() const {
    bool found = false;
    each_value([&](const at::Tensor& value) { found |= ManagedStorage::of(value) != nullptr; });
    return found;
  }

  bool unit_alpha() const { return values()[2].isInt() && values()[2].toInt() == 1; }

  void return_self_if(bool done) {
    if (!done) return run_leased();
    stack_.resize(base_ + 1);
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

  void run_composite() { touches_managed() ? op_.redispatchBoxed(keys_, &stack_) : run_kernel(); }

  void run_recurrent() {
    StorageLease lease;
    if (!tensor(0).is_cpu()) lease_arguments(lease);
    run_composite();
  }

  void run_leased() {
    StorageLease lease;
    lease_arguments(lease);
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
    absl::InlinedVector<const c10::StorageImpl*, 4> given;
    if (building != nullptr) {
      each_value([&](const at::Tensor& value) {
        if (value.has_storage()) given.push_back(value.storage().unsafeGetStorageImpl());
      });
    }
    {
      const c10::impl::ExcludeDispatchKeyGuard below(kKey);
      op_.redispatchBoxed(keys_, &stack_);
    }
    each_value([&](const at::Tensor& result) {
      if (!result.has_storage() || is_tagged(result)) return;
      const c10::Storage& storage = result.storage();
      if (ManagedStorage::of(result) != nullptr) {
        tag(result);  // `set_` makes an alias without inheriting
      } else if (building != nullptr && storage.use_count() == 1 &&
                 std::ranges::find(given, storage.unsafeGetStorageImpl()) == given.end()) {
        building->note_made(result);
      }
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
};

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  // Not inside a composite, which may still be filling a tensor that it made.
  static thread_local int depth = 0;
  if (Building* const building = Building::current(); building != nullptr && depth == 0) {
    building->move_older();
  }
  ++depth;
  const auto leave = c10::make_scope_exit([] { --depth; });
  Call(op, keys, *stack).run();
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
