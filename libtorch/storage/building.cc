#include "libtorch/storage/building.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "libtorch/storage/devices.h"

namespace spillway::libtorch {
namespace {

// Smaller buffers, such as running statistics, follow each rank's own batches.
constexpr size_t kMinSharedBufferBytes = Bytes::kib(64).count();
// How much may stay in ordinary memory besides the newest tensor.
constexpr size_t kKeepBytes = Bytes::mib(1).count();
// A layer makes its weight and its bias before it fills them, and should send them only once.
constexpr size_t kUnsharedParameters = 2;
constexpr size_t kWatchedTensors = 8;

thread_local Building* innermost = nullptr;

}  // namespace

Building::Building(std::shared_ptr<Runtime> runtime, bool initializes, bool finds_parameters)
    : runtime_(std::move(runtime)),
      initializes_(initializes),
      finds_parameters_(finds_parameters && runtime_->engine.ranks() > 1),
      outer_(std::exchange(innermost, this)),
      intercept_everything_(kKey) {}

Building::~Building() { innermost = outer_; }

Building* Building::current() { return innermost; }

void Building::note_made(const at::Tensor& tensor) {
  const size_t bytes = tensor.storage().nbytes();
  // Wider integers are indices, and single bytes are quantized weights.
  const bool may_be_weights = dtype_of(tensor.scalar_type()) != DType::kByte ||
                              (tensor.itemsize() == 1 && tensor.scalar_type() != c10::kBool);
  if (!is_supported(tensor.device()) || !may_be_weights || is_subclass(tensor) ||
      bytes < kMinMovedBytes) {
    return;
  }
  if (finds_parameters_) newest_.emplace_back(tensor.getIntrusivePtr());
  if (newest_.size() > kWatchedTensors) newest_.pop_front();
  if (ManagedStorage::of(tensor) != nullptr) return;
  tag(tensor);
  made_.push_back({tensor.storage().getWeakStorageImpl(), tensor.scalar_type(), bytes,
                   name_for(tensor.sizes())});
  made_bytes_ += bytes;
}

std::optional<Building::Made> Building::take_made(const at::Tensor& tensor) {
  const auto found =
      std::ranges::find(made_, tensor.storage().unsafeGetStorageImpl(),
                        [](const Made& each) { return each.storage._unsafe_get_target(); });
  if (found == made_.end()) return std::nullopt;
  Made made = std::move(*found);
  made_.erase(found);
  made_bytes_ -= made.bytes;
  return made;
}

bool Building::defer(const c10::OperatorHandle& fill, c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& tensor = arguments[0].toTensor();
  const auto is_tensor = [](const c10::IValue& value) { return value.isTensor(); };
  if (!is_tagged(tensor) || !covers_storage(tensor) ||
      dtype_of(tensor.scalar_type()) == DType::kByte ||
      (tensor.requires_grad() && c10::GradMode::is_enabled()) ||
      std::ranges::count_if(arguments, is_tensor) > 1) {
    return false;
  }
  const auto deferred = std::make_shared<const DeferredFill>(fill, arguments);
  c10::StorageImpl& impl = *tensor.storage().unsafeGetStorageImpl();
  if (ManagedStorage::of(tensor) == nullptr && impl.resizable()) {
    if (const std::optional<Made> made = take_made(tensor))
      ManagedStorage::enrol(runtime_, impl, made->type, made->name, {}).become_absent();
  }
  const ManagedStorage* const storage = stored(tensor);
  if (storage == nullptr || !storage->was_built() || storage->is_leased() ||
      storage->dtype() != dtype_of(tensor.scalar_type())) {
    return false;
  }
  storage->before_write();
  storage->defer(deferred);
  return true;
}

void Building::note_parameter(const at::Tensor& parameter) {
  if (runtime_->engine.ranks() == 1 || !is_tagged(parameter) || !parameter.has_storage()) return;
  const ManagedStorage* const storage = ManagedStorage::of(parameter);
  if (std::optional<Made> made = take_made(parameter)) {
    parameters_.push_back(*std::move(made));
  } else if (storage != nullptr && !storage->shared() && storage->was_built() &&
             storage->runtime() == runtime_) {
    parameters_.push_back({parameter.storage().getWeakStorageImpl()});
  }
  while (parameters_.size() > kUnsharedParameters) share_oldest();
}

void Building::move_older() {
  for (const WeakTensor& weak : std::exchange(newest_, {})) {
    const auto tensor = weak.lock();
    if (!tensor) continue;
    const at::Tensor made(tensor);
    if (made.requires_grad() && made.is_leaf()) {
      note_parameter(made);
    } else {
      newest_.push_back(weak);
    }
  }
  while (made_.size() > 1 && made_bytes_ - made_.back().bytes > kKeepBytes) move_oldest();
}

void Building::finish() {
  while (!parameters_.empty()) share_oldest();
  while (!made_.empty()) move_oldest();
  // Later, one rank alone might be the first to read one.
  for (const auto& weak : std::exchange(shared_, {})) {
    if (const auto storage = weak.lock()) std::ignore = ManagedStorage::of(storage.get())->id();
  }
}

void Building::move_oldest() {
  const Made made = std::move(made_.front());
  made_.pop_front();
  made_bytes_ -= made.bytes;
  if (const auto storage = made.storage.lock())
    ManagedStorage::move_in(runtime_, *storage, made.type, made.name, {});
}

void Building::share_oldest() {
  const Made made = std::move(parameters_.front());
  parameters_.pop_front();
  const auto storage = made.storage.lock();
  if (!storage) return;
  ManagedStorage::move_in(runtime_, *storage, made.type, made.name, {.shared = true});
  if (ManagedStorage* const managed = ManagedStorage::of(storage.get())) {
    managed->share();
    shared_.push_back(made.storage);
  }
}

bool is_shared_with_module(const at::Tensor& tensor, bool is_parameter) {
  const ManagedStorage* const storage = ManagedStorage::of(tensor);
  return is_parameter ||
         (storage != nullptr &&
          (storage->shared() || (storage->was_built() && storage->dtype() != DType::kByte &&
                                 tensor.storage().nbytes() >= kMinSharedBufferBytes)));
}

}  // namespace spillway::libtorch
