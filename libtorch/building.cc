#include "libtorch/building.h"

#include <algorithm>

#include "libtorch/devices.h"

namespace spillway::libtorch {
namespace {

// Smaller results are scalars and the like. Those that end up in the module are managed with it.
constexpr size_t kMinMovedBytes = Bytes::kib(1).count();
// What is moved is shared by the ranks, and small buffers, such as running statistics, must not be.
constexpr size_t kMinSharedBytes = Bytes::kib(64).count();
constexpr Purpose kBuilt{Role::kParameter, /*shared=*/true};
// How much may stay in ordinary memory besides the newest tensor.
constexpr size_t kKeepBytes = Bytes::mib(1).count();

thread_local Building* innermost = nullptr;

}  // namespace

Building::Building(std::shared_ptr<Runtime> runtime, bool initializes)
    : runtime_(std::move(runtime)),
      initializes_(initializes),
      outer_(std::exchange(innermost, this)),
      intercept_everything_(kKey) {}

Building::~Building() { innermost = outer_; }

Building* Building::current() { return innermost; }

Purpose Building::purpose_of(Role role) {
  return innermost != nullptr && role == Role::kParameter ? kBuilt : Purpose{role};
}

void Building::note_made(const at::Tensor& tensor) {
  const size_t bytes = tensor.storage().nbytes();
  if (!is_supported(tensor.device()) || dtype_of(tensor.scalar_type()) == DType::kByte ||
      bytes < (runtime_->engine.ranks() > 1 ? kMinSharedBytes : kMinMovedBytes)) {
    return;
  }
  tag(tensor);
  made_.push_back({tensor.storage().getWeakStorageImpl(), tensor.scalar_type(), bytes,
                   name_for(tensor.sizes())});
  made_bytes_ += bytes;
}

void Building::leave_blank(const at::Tensor& tensor) {
  if (ManagedStorage::of(tensor) != nullptr) return;
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const auto made = std::ranges::find(
      made_, &storage, [](const Made& each) { return each.storage._unsafe_get_target(); });
  if (made != made_.end() && covers_storage(tensor)) {
    ManagedStorage::enrol(runtime_, storage, made->type, made->name, kBuilt).become_absent();
  } else {
    tensor.zero_();
  }
}

void Building::move_older() {
  while (made_.size() > 1 && made_bytes_ - made_.back().bytes > kKeepBytes) move_oldest();
}

void Building::finish() {
  while (!made_.empty()) move_oldest();
}

void Building::move_oldest() {
  const Made made = std::move(made_.front());
  made_.pop_front();
  made_bytes_ -= made.bytes;
  const auto storage = made.storage.lock();
  if (!storage || storage->nbytes() == 0 || ManagedStorage::of(storage.get()) != nullptr) return;
  // It has lent its memory for good, as to NumPy.
  if (!storage->resizable()) return;
  ManagedStorage::enrol(runtime_, *storage, made.type, made.name, kBuilt).take_over();
}

}  // namespace spillway::libtorch
