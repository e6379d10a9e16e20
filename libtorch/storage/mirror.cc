// The part of ManagedStorage for while it has memory of its own.

#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "libtorch/platform/cpu_allocator.h"
#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {

void ManagedStorage::admit(const at::TensorBase& tensor) {
  tag(tensor);
  const std::lock_guard lock(mirror_mutex_);
  if (mirrored_) admitted_.try_emplace(tensor.unsafeGetTensorImpl(), tensor.getIntrusivePtr());
}

bool ManagedStorage::has_strangers() const {
  if (was_absent_) return false;
  // Memory that the storage only borrows, as from `from_blob`, is read by its owner too.
  if (own_memory_.get_context() == nullptr) return true;
  const size_t sharing = std::ranges::count_if(admitted_, [&](const auto& admitted) {
    const auto tensor = admitted.second.lock();
    return tensor && tensor->unsafe_storage().unsafeGetStorageImpl() == &storage_;
  });
  return users() > sharing;
}

void ManagedStorage::take_over() {
  store_own_memory();
  become_absent();
}

bool ManagedStorage::try_take_over() {
  const std::lock_guard lock(mirror_mutex_);
  if (!mirrored_ || mirror_holders_ > 0 || is_leased() || has_strangers()) return false;
  take_over();
  return true;
}

void ManagedStorage::become_absent() {
  forbid_raw_access_between_leases();
  point_at(nullptr);
  release(std::move(own_memory_), storage_.nbytes());
  admitted_.clear();
  was_absent_ = true;
  mirrored_ = false;
}

bool ManagedStorage::hold_mirror() {
  if (!mirrored_) return false;
  const std::lock_guard lock(mirror_mutex_);
  if (mirrored_) ++mirror_holders_;
  return mirrored_;
}

void ManagedStorage::release_mirror() {
  const std::lock_guard lock(mirror_mutex_);
  --mirror_holders_;
}

void ManagedStorage::become_mirrored() {
  before_write();
  std::ignore = id();  // it has its values from now on
  const c10::DeviceGuard guard(device_);
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  own_memory_ = c10::GetAllocator(device_.type())->allocate(storage_.nbytes());
  if (is_leased()) {
    bytes_at(own_memory_.get(), storage_.nbytes(), device_)
        .copy_(bytes_at(storage_.mutable_data(), storage_.nbytes(), device_));
  } else {
    copy_from_engine();
  }
  mirrored_ = true;
  point_at(own_memory_.get());
}

at::Tensor ManagedStorage::lend(const at::Tensor& tensor) {
  TORCH_CHECK(!shared(), "spillway: the ranks share ", name_,
              ", so none has memory to lend for it; export a clone()");
  const std::lock_guard lock(mirror_mutex_);
  if (!mirrored_) become_mirrored();
  ++mirror_holders_;
  const auto give_back = [this, alive = tensor.storage()](void* /*data*/) {
    release_mirror();
    try {
      try_take_over();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): its next use tries again.
    }
  };
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  return at::from_blob(
      static_cast<std::byte*>(own_memory_.get()) + tensor.storage_offset() * tensor.itemsize(),
      tensor.sizes(), tensor.strides(), give_back, at::dtype(tensor.scalar_type()).device(device_),
      device_);
}

void ManagedStorage::copy_to_engine() const { copy_mirror(Access::kOverwrite); }
void ManagedStorage::copy_from_engine() const { copy_mirror(Access::kRead); }

// From a device it goes straight to the host, so it needs no room on a card that may be full.
void ManagedStorage::copy_mirror(Access access) const {
  const std::span own(static_cast<std::byte*>(own_memory_.get()), storage_.nbytes());
  if (device_.is_cpu()) {
    return check(access == Access::kRead ? engine().read(id_, own) : engine().write(id_, own));
  }
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  each_chunk(access, [&](uint64_t offset_bytes, std::span<std::byte> chunk) {
    const at::Tensor stored = bytes_at(chunk.data(), chunk.size(), c10::kCPU);
    const at::Tensor mirror = bytes_at(&own[offset_bytes], chunk.size(), device_);
    access == Access::kRead ? mirror.copy_(stored) : stored.copy_(mirror);
  });
}

void ManagedStorage::warn_still_mirrored() {
  if (std::exchange(warned_, true)) return;
  TORCH_WARN(
      "spillway: ", name_,
      " stays in ordinary memory, outside the budget, for as long as a view or alias that is "
      "not managed shares its bytes. Drop that, or make it afterwards");
}

}  // namespace spillway::libtorch
