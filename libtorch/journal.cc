#include "libtorch/journal.h"

#include <ATen/Context.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/InferenceMode.h>

#include "libtorch/intercept.h"
#include "libtorch/tiles.h"

namespace spillway::libtorch {
namespace {

thread_local Journal* journal = nullptr;

void duplicate(const at::Tensor& target, const at::Tensor& source) {
  if (stored(source) != nullptr || stored(target) != nullptr) {
    return copy_by_tiles(split(stored(source) != nullptr ? source : target), target, source);
  }
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  target.copy_(source);
}

}  // namespace

RandomState::RandomState(const std::vector<c10::Device>& devices) {
  const auto note = [&](c10::Device device) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::lock_guard lock(generator.mutex());
    states_.emplace_back(generator, generator.get_state());
  };
  note(c10::kCPU);
  for (const c10::Device device : devices) {
    if (device.is_cuda()) note(device);
  }
}

void RandomState::restore() const {
  for (auto [generator, state] : states_) {
    const std::lock_guard lock(generator.mutex());
    generator.set_state(state);
  }
}

void Journal::run(const std::vector<c10::Device>& devices, const std::function<void()>& body) {
  install_interceptor();
  const RandomState random(devices);
  Journal kept;
  std::exception_ptr thrown;
  journal = &kept;
  try {
    const c10::impl::IncludeDispatchKeyGuard intercept_everything(kKey);
    body();
  } catch (...) {
    thrown = std::current_exception();
  }
  journal = kept.outer_;
  random.restore();
  kept.undo();
  if (thrown) std::rethrow_exception(thrown);
}

Journal* Journal::current() { return journal; }

void Journal::note_made(const at::Tensor& tensor) {
  ignored_.insert(tensor.storage().unsafeGetStorageImpl());
  if (outer_ != nullptr) outer_->note_made(tensor);
}

void Journal::before_write(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.is_meta() || tensor.is_quantized() ||
      ignored_.contains(tensor.storage().unsafeGetStorageImpl())) {
    return;
  }
  const ManagedStorage* const managed = stored(tensor);
  if (managed != nullptr && managed->is_gradient_of_weights()) return;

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
  ignored_.insert(tensor.storage().unsafeGetStorageImpl());
}

void Journal::undo() const {
  const c10::InferenceMode not_recorded;
  for (const auto& [original, kept] : originals_and_copies_) {
    // One that nobody else has may be from `from_blob`, whose memory is gone by now.
    if (original.storage().use_count() > 1) duplicate(original, kept);
  }
}

}  // namespace spillway::libtorch
