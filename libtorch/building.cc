#include "libtorch/building.h"

#include "libtorch/adoption.h"
#include "libtorch/devices.h"
#include "libtorch/internals.h"

namespace spillway::libtorch {
namespace {

// Smaller results are scalars and the like. Those that end up in the module are managed with it.
constexpr size_t kMinBytes = Bytes::kib(1).count();
// How much may stay in ordinary memory besides the newest tensor.
constexpr size_t kKeepBytes = Bytes::mib(1).count();

thread_local Building* building = nullptr;

}  // namespace

Building::Building(std::shared_ptr<Runtime> runtime)
    : runtime_(std::move(runtime)),
      outer_(std::exchange(building, this)),
      intercept_everything_(kKey) {}

Building::~Building() { building = outer_; }

Building* Building::current() { return building; }

void Building::note_made(const at::Tensor& tensor) {
  const size_t bytes = tensor.storage().nbytes();
  if (!is_supported(tensor.device()) || dtype_of(tensor.scalar_type()) == DType::kByte ||
      bytes < kMinBytes) {
    return;
  }
  tag(tensor);
  made_.push_back({tensor.storage().getWeakStorageImpl(), tensor.scalar_type(), bytes,
                   describe("tensor", count_++, tensor)});
  made_bytes_ += bytes;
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

  // One that is too large may yet be converted or dropped. If the module keeps it, managing the
  // module refuses it by name.
  ManagedStorage& managed = enrol(runtime_, *storage, made.type, made.name);
  if (runtime_->engine.check_fits(managed.id(), tier_of(managed.device())).ok()) {
    managed.take_over();
  } else {
    managed.detach();
  }
}

}  // namespace spillway::libtorch
