#include "libtorch/adoption.h"

#include <algorithm>

#include "libtorch/devices.h"

namespace spillway::libtorch {

std::string describe(const char* kind, size_t index, const at::Tensor& tensor) {
  return c10::str(kind, " ", index, " ", tensor.sizes());
}

Adoption::~Adoption() {
  for (ManagedStorage* storage : enrolled_) storage->detach();
}

void check_dense(const at::Tensor& tensor, const std::string& name) {
  TORCH_CHECK(tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
              "spillway: ", name, " is sparse, nested or quantized; only dense tensors can be ",
              "offloaded, so convert it or leave it out");
  TORCH_CHECK(is_supported(tensor.device()), "spillway: ", name, " is on ", tensor.device(),
              "; only tensors on the CPU or on a CUDA device can be offloaded");
}

ManagedStorage* Adoption::add(const at::Tensor& tensor, const std::string& name, bool shared) {
  check_dense(tensor, name);
  if (tensor.numel() == 0) return nullptr;

  ManagedStorage* storage = ManagedStorage::of(tensor);
  if (storage == nullptr) {
    storage = &ManagedStorage::enrol(runtime_, *tensor.storage().unsafeGetStorageImpl(),
                                     tensor.scalar_type(), name, {Role::kParameter, shared});
    enrolled_.push_back(storage);
  }
  TORCH_CHECK(storage->runtime() == runtime_, "spillway: ", storage->name(),
              " belongs to another Offload; pass that one here, or use a clone of the tensor");
  storage->admit(tensor);
  if (storage->mirrored() && seen_.insert(storage).second) mirrored_.push_back(storage);
  return storage;
}

std::vector<ManagedStorage*> Adoption::commit() {
  check(runtime_->engine.reserve());
  const std::vector<ManagedStorage*> enrolled = std::exchange(enrolled_, {});
  std::optional<c10::Device> vacated;
  for (ManagedStorage* storage : mirrored_) {
    if (storage->has_strangers()) continue;
    storage->take_over();
    if (!storage->device().is_cpu()) vacated = storage->device();
  }
  for (const ManagedStorage* storage : enrolled) {
    if (!storage->mirrored() || !storage->shared()) continue;
    storage->copy_to_engine();
    storage->copy_from_engine();  // rank 0's values
  }
  if (vacated) empty_cache(*vacated);
  std::erase_if(mirrored_, [](const ManagedStorage* storage) { return !storage->mirrored(); });
  return std::move(mirrored_);
}

}  // namespace spillway::libtorch
