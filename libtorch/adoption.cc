#include "libtorch/adoption.h"

#include <algorithm>

#include "libtorch/devices.h"

namespace spillway::libtorch {

std::string describe(const char* kind, size_t index, const at::Tensor& tensor) {
  return c10::str(kind, " ", index, " ", tensor.sizes());
}

ManagedStorage& enrol(const std::shared_ptr<Runtime>& runtime, c10::StorageImpl& storage,
                      c10::ScalarType type, const std::string& name) {
  check(use_device(runtime, storage.device()));
  DType dtype = dtype_of(type);
  if (storage.nbytes() % size_of(dtype) != 0) dtype = DType::kByte;
  const TensorId id = check(runtime->engine.add({name, dtype, storage.nbytes() / size_of(dtype)}));
  return ManagedStorage::attach(storage, runtime, id, dtype, name);
}

Adoption::~Adoption() {
  for (ManagedStorage* storage : enrolled_) storage->detach();
}

ManagedStorage* Adoption::add(const at::Tensor& tensor, const std::string& name) {
  TORCH_CHECK(tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
              "spillway: ", name, " is sparse, nested or quantized; only dense tensors can be ",
              "offloaded, so convert it or leave it out");
  TORCH_CHECK(is_supported(tensor.device()), "spillway: ", name, " is on ", tensor.device(),
              "; only tensors on the CPU or on a CUDA device can be offloaded");
  if (tensor.numel() == 0) return nullptr;

  ManagedStorage* storage = ManagedStorage::of(tensor);
  if (storage == nullptr) {
    storage =
        &enrol(runtime_, *tensor.storage().unsafeGetStorageImpl(), tensor.scalar_type(), name);
    enrolled_.push_back(storage);
    largest_[tensor.is_cpu() ? 0 : 1].note(storage->id(), tensor);
  }
  TORCH_CHECK(storage->runtime() == runtime_, "spillway: ", storage->name(),
              " belongs to another Offload; pass that one here, or use a clone of the tensor");
  storage->admit(tensor);
  if (storage->mirrored() && seen_.insert(storage).second) mirrored_.push_back(storage);
  return storage;
}

void Adoption::Largest::note(TensorId id, const at::Tensor& tensor) {
  const bool follows_largest = std::exchange(was_last, false);
  if (tensor.storage().nbytes() > bytes) {
    *this = {{id}, tensor.storage().nbytes(), tensor.device(), true};
  } else if (follows_largest && tensor.dim() == 1) {
    ids.push_back(id);
  }
}

std::vector<ManagedStorage*> Adoption::commit() {
  const Engine& engine = runtime_->engine;
  for (const Largest& largest : largest_) {
    // Without a budget of its own, the device's room is known only once these tensors have left it.
    const Tier tier = tier_of(largest.device);
    if (largest.ids.empty() || (tier == Tier::kDevice && !runtime_->has_device_budget)) continue;
    if (!engine.check_fits(largest.ids.front(), tier).ok())
      check(engine.check_fits(largest.ids, tier));
  }
  check(runtime_->engine.reserve());
  enrolled_.clear();
  std::optional<c10::Device> vacated;
  for (ManagedStorage* storage : mirrored_) {
    if (storage->has_strangers()) continue;
    storage->take_over();
    if (!storage->device().is_cpu()) vacated = storage->device();
  }
  if (vacated) empty_cache(*vacated);
  std::erase_if(mirrored_, [](const ManagedStorage* storage) { return !storage->mirrored(); });
  return std::move(mirrored_);
}

}  // namespace spillway::libtorch
