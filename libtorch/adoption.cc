#include "libtorch/adoption.h"

#include <algorithm>

namespace spillway::libtorch {

std::string describe(const char* kind, size_t index, const at::Tensor& tensor) {
  return c10::str(kind, " ", index, " ", tensor.sizes());
}

ManagedStorage& enrol(const std::shared_ptr<Runtime>& runtime, c10::StorageImpl& storage,
                      c10::ScalarType type, const std::string& name) {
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
  TORCH_CHECK(tensor.is_cpu(), "spillway: ", name, " is on ", tensor.device(),
              ", and this build offloads only tensors on the CPU; leave the model there");
  if (tensor.numel() == 0) return nullptr;

  ManagedStorage* storage = ManagedStorage::of(tensor);
  if (storage == nullptr) {
    storage =
        &enrol(runtime_, *tensor.storage().unsafeGetStorageImpl(), tensor.scalar_type(), name);
    enrolled_.push_back(storage);
    note_size(*storage, tensor);
  }
  TORCH_CHECK(storage->runtime() == runtime_, "spillway: ", storage->name(),
              " belongs to another Offload; pass that one here, or use a clone of the tensor");
  storage->admit(tensor);
  if (storage->mirrored() && seen_.insert(storage).second) mirrored_.push_back(storage);
  return storage;
}

void Adoption::note_size(const ManagedStorage& storage, const at::Tensor& tensor) {
  const bool follows_largest = std::exchange(last_was_largest_, false);
  if (tensor.storage().nbytes() > largest_bytes_) {
    largest_bytes_ = tensor.storage().nbytes();
    largest_ = {storage.id()};
    last_was_largest_ = true;
  } else if (follows_largest && tensor.dim() == 1) {
    largest_.push_back(storage.id());
  }
}

std::vector<ManagedStorage*> Adoption::commit() {
  if (!largest_.empty() && !runtime_->engine.check_fits(largest_.front()).ok()) {
    check(runtime_->engine.check_fits(largest_));
  }
  check(runtime_->engine.reserve());
  enrolled_.clear();
  for (ManagedStorage* storage : mirrored_) {
    if (!storage->has_strangers()) storage->take_over();
  }
  std::erase_if(mirrored_, [](const ManagedStorage* storage) { return !storage->mirrored(); });
  return std::move(mirrored_);
}

}  // namespace spillway::libtorch
