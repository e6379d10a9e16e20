#include "libtorch/autograd/journal.h"

#include <ATen/Context.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include "libtorch/storage/adoption.h"
#include "libtorch/storage/tiles.h"

namespace spillway::libtorch {
namespace {

thread_local Journal* innermost = nullptr;

void duplicate(const at::Tensor& target, const at::Tensor& source) {
  if (stored(source) != nullptr || stored(target) != nullptr) {
    return copy_by_tiles(split(stored(source) != nullptr ? source : target), target, source);
  }
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  target.copy_(source);
}

}  // namespace

RandomState::RandomState(const std::vector<c10::Device>& devices) {
  add(at::globalContext().defaultGenerator(c10::kCPU));
  for (const c10::Device device : devices) {
    if (device.is_cuda()) add(at::globalContext().defaultGenerator(device));
  }
}

void RandomState::add(const at::Generator& generator) {
  if (std::ranges::any_of(states_, [&](const auto& each) { return each.first == generator; }))
    return;
  at::Generator own = generator;
  const std::lock_guard lock(own.mutex());
  states_.emplace_back(own, own.get_state());
}

void RandomState::restore() const {
  for (auto [generator, state] : states_) {
    const std::lock_guard lock(generator.mutex());
    generator.set_state(state);
  }
}

void Journal::record(const std::function<void()>& body) {
  outer_ = std::exchange(innermost, this);
  const auto leave = c10::make_scope_exit([this] { innermost = outer_; });
  const c10::impl::IncludeDispatchKeyGuard intercept_everything(kKey);
  // Autograd has threads of its own for a GPU, which keep no journal.
  c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  const auto restore_threads =
      c10::make_scope_exit([&autograd, had = autograd.get_multithreading_enabled()] {
        autograd.set_multithreading_enabled(had);
      });
  if (scope_ == Scope::kTensors) autograd.set_multithreading_enabled(false);
  body();
}

void Journal::rehearse(const std::function<void()>& body) {
  std::exception_ptr thrown;
  try {
    record(body);
  } catch (...) {
    thrown = std::current_exception();
  }
  undo();
  if (thrown) std::rethrow_exception(thrown);
}

Journal* Journal::current() { return innermost; }

void Journal::share(Journal* journal) { innermost = journal; }

void Journal::note_made(const at::Tensor& tensor) {
  made_.insert(tensor.storage().unsafeGetStorageImpl());
  if (outer_ != nullptr) outer_->note_made(tensor);
}

void Journal::note_argument(const c10::IValue& argument) {
  if (outer_ != nullptr) outer_->note_argument(argument);
  if (argument.isGenerator()) random_.add(argument.toGenerator());
  if (scope_ != Scope::kTensors || !argument.isTensor()) return;
  const at::Tensor& tensor = argument.toTensor();
  if (!tensor.defined() || !tensor.requires_grad() || !tensor.is_leaf()) return;
  gradients_.try_emplace(tensor.unsafeGetTensorImpl(), WeakTensor(tensor.getIntrusivePtr()),
                         tensor.grad());
}

void Journal::before_assignment(const at::Tensor& tensor) {
  if (outer_ != nullptr) outer_->before_assignment(tensor);
  // A lazy module gives its empty parameters their memory once, and never again.
  if (scope_ != Scope::kTensors || !is_dense(tensor) || tensor.numel() == 0 ||
      made_.contains(tensor.storage().unsafeGetStorageImpl())) {
    return;
  }
  const ManagedStorage* const managed = stored(tensor);
  if (managed != nullptr && managed->is_gradient_of_weights()) return;
  // The memory of a tensor that is gone would count in a plan for nothing.
  absl::erase_if(data_, [](const auto& entry) { return entry.second.first.expired(); });
  data_.try_emplace(tensor.unsafeGetTensorImpl(), WeakTensor(tensor.getIntrusivePtr()),
                    tensor.tensor_data());
}

void Journal::before_write(const at::Tensor& tensor) {
  if (outer_ != nullptr) outer_->before_write(tensor);
  if (!is_dense(tensor) || !tensor.has_storage() || tensor.is_meta()) return;
  const c10::StorageImpl* const storage = tensor.storage().unsafeGetStorageImpl();
  if (made_.contains(storage) || copied_.contains(storage)) return;
  const ManagedStorage* const managed = stored(tensor);
  if (managed != nullptr && managed->is_gradient_of_weights() &&
      (scope_ == Scope::kValues || managed->birth() > birth_)) {
    return;
  }

  const c10::InferenceMode not_recorded;
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const Layout all(static_cast<int64_t>(tensor.storage().nbytes() / tensor.element_size()), 1);
  const at::Tensor original = tensor_on(tensor.storage(), tensor.scalar_type(), all);
  const at::Tensor kept =
      managed == nullptr
          ? at::empty_like(original)
          : ManagedStorage::zeros(managed->runtime(), all, tensor.scalar_type(), tensor.device(),
                                  "a copy of " + managed->name(), {Role::kActivation});
  duplicate(kept, original);
  originals_and_copies_.emplace_back(original, kept);
  copied_.insert(storage);
}

void Journal::undo() const {
  for (const auto& [generator, state] : random_.states()) {
    if (innermost != nullptr) innermost->note_argument(generator);
  }
  random_.restore();
  for (const auto& [original, kept] : originals_and_copies_) {
    // One that nobody else has may be from `from_blob`, whose memory is gone by now.
    if (original.storage().use_count() == 1) continue;
    if (innermost != nullptr) innermost->before_write(original);
    const c10::InferenceMode not_recorded;
    duplicate(original, kept);
  }
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  for (const auto& [impl, earlier] : data_) {
    if (const auto tensor = earlier.first.lock()) at::Tensor(tensor).set_data(earlier.second);
  }
  for (const auto& [impl, earlier] : gradients_) {
    if (const auto tensor = earlier.first.lock())
      at::Tensor(tensor).mutable_grad() = earlier.second;
  }
}

}  // namespace spillway::libtorch
