#include "libtorch/storage/adoption.h"

#include <algorithm>

#include "core/checksum.h"
#include "core/wire.h"
#include "libtorch/storage/devices.h"
#include "libtorch/storage/late_masters.h"
#include "libtorch/storage/ordinary.h"

namespace spillway::libtorch {
namespace {

uint64_t checksum_of(const at::Tensor& tensor) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const at::Tensor values =
      tensor.is_cpu() && tensor.is_contiguous() ? tensor : ordinary_copy(tensor);
  return checksum({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()});
}

}  // namespace

std::string describe(const char* kind, size_t index, const at::Tensor& tensor) {
  return c10::str(kind, " ", index, " ", tensor.sizes());
}

Adoption::~Adoption() {
  for (ManagedStorage* storage : enrolled_) storage->detach();
}

bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == c10::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         !is_subclass(tensor);
}

void check_dense(const at::Tensor& tensor, const std::string& name) {
  TORCH_CHECK(
      !is_subclass(tensor), "spillway: ", name, " is of a tensor subclass with operations ",
      "of its own, such as a DTensor or a quantized weight, and those cannot be trained here; ",
      "freeze it, or train it with another optimizer");
  TORCH_CHECK(is_dense(tensor), "spillway: ", name, " is sparse, nested or quantized; only dense ",
              "tensors can be offloaded, so convert it or leave it out");
  TORCH_CHECK(is_supported(tensor.device()), "spillway: ", name, " is on ", tensor.device(),
              "; only tensors on the CPU or on a CUDA device can be offloaded");
}

ManagedStorage* Adoption::add(const at::Tensor& tensor, const std::string& name, bool shared,
                              Role role) {
  if (is_subclass(tensor) && !tensor.requires_grad()) return nullptr;
  check_dense(tensor, name);
  if (tensor.numel() == 0) return nullptr;

  ManagedStorage* storage = ManagedStorage::of(tensor);
  if (storage == nullptr) {
    storage = &ManagedStorage::enrol(runtime_, *tensor.storage().unsafeGetStorageImpl(),
                                     tensor.scalar_type(), name, {role, shared});
    enrolled_.push_back(storage);
    if (storage->shared()) newly_shared_.push_back(tensor);
  }
  TORCH_CHECK(storage->runtime() == runtime_, "spillway: ", storage->name(),
              " belongs to another Offload; pass that one here, or use a clone of the tensor");
  if (shared && !storage->shared() && storage->role() == Role::kParameter &&
      runtime_->engine.ranks() > 1) {
    std::ignore = storage->id();  // a fill that was put off is each rank's own business until now
    storage->share();
  }
  storage->admit(tensor);
  if (storage->mirrored() && seen_.insert(storage).second) mirrored_.push_back(storage);
  if (has_late_masters(tensor)) with_late_masters_.push_back(tensor);
  return storage;
}

// Ranks match their tensors by the order in which they come.
void Adoption::compare_with_other_ranks() const {
  std::vector<uint64_t> own;
  std::ranges::transform(newly_shared_, std::back_inserter(own), checksum_of);
  std::vector<std::vector<uint64_t>> all;
  for (const std::string& note : check(runtime_->engine.all_gather(wire::packed(own))))
    all.push_back(wire::unpacked<std::vector<uint64_t>>(note));
  for (size_t rank = 1; rank < all.size(); ++rank) {
    const size_t first = std::ranges::mismatch(all[0], all[rank]).in1 - all[0].begin();
    if (first >= newly_shared_.size()) continue;
    const std::string& name = ManagedStorage::of(newly_shared_[first])->name();
    TORCH_CHECK(DifferingWrites::are_allowed(*runtime_), "spillway: ranks 0 and ", rank,
                " assign different values to ", name, ", of which they have only one; assign the ",
                "same on every rank");
    std::vector expected = all[0];
    std::ranges::sort(expected);
    std::ranges::sort(all[rank]);
    TORCH_CHECK(expected != all[rank], "spillway: ranks 0 and ", rank, " list their parameters in ",
                "different orders, from ", name,
                " on; list them as the module does, and not from a set");
  }
}

std::vector<ManagedStorage*> Adoption::commit() {
  check(runtime_->engine.reserve());
  if (!newly_shared_.empty()) compare_with_other_ranks();
  const std::vector<ManagedStorage*> enrolled = std::exchange(enrolled_, {});
  std::optional<c10::Device> vacated;
  for (ManagedStorage* storage : mirrored_) {
    if (storage->try_take_over() && !storage->device().is_cpu()) vacated = storage->device();
  }
  for (const ManagedStorage* storage : enrolled) {
    if (!storage->mirrored() || !storage->shared()) continue;
    storage->copy_to_engine();
    storage->copy_from_engine();  // rank 0's values
  }
  if (vacated) empty_cache(*vacated);
  restore_late_masters(with_late_masters_);
  std::erase_if(mirrored_, [](const ManagedStorage* storage) { return !storage->mirrored(); });
  return std::move(mirrored_);
}

}  // namespace spillway::libtorch
