// The part of ManagedStorage for autocast's copies of weights.
//
// Autocast caches each cast and autograd saves it, so together they are half as large as the model.
// Making one again is far cheaper than moving it. So a cast has memory only while it is leased, and
// enters the store only if its source is about to change, or something needs it there.

#include <ATen/core/LegacyTypeDispatch.h>

#include "libtorch/storage/tiles.h"

namespace spillway::libtorch {

ManagedStorage& ManagedStorage::enrol_cast(const at::Tensor& cast, const at::Tensor& source) {
  ManagedStorage& weights = *of(source);
  ManagedStorage& self = attach(std::unique_ptr<ManagedStorage>(new ManagedStorage(
      *cast.storage().unsafeGetStorageImpl(), weights.runtime_, TensorId::kNone,
      dtype_of(cast.scalar_type()), {Role::kActivation}, weights.name_ + " (cast)")));
  tag(cast);
  self.forbid_raw_access_between_leases();
  self.mirrored_ = false;
  self.was_absent_ = true;
  {
    const UnwindableLock lock(self.mutex_);
    self.cast_.emplace(Cast{view_of(source, source), cast, cast.scalar_type()});
    self.is_cast_ = true;
    self.leases_ = 1;
    self.point_at(self.own_memory_.get());
  }
  const UnwindableLock lock(weights.mutex_);
  std::erase_if(weights.casts_, [](const auto& other) { return other.expired(); });
  weights.casts_.push_back(cast.storage().getWeakStorageImpl());
  return self;
}

const ManagedStorage* ManagedStorage::source_of_cast() const {
  const UnwindableLock lock(mutex_);
  return cast_ ? of(cast_->source) : nullptr;
}

bool ManagedStorage::open_cast() {
  const UnwindableLock lock(mutex_);
  if (!cast_) return false;
  if (leases_ == 0) {
    remake_cast();
    point_at(own_memory_.get());
  }
  ++leases_;
  return true;
}

void ManagedStorage::remake_cast() const {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const at::AutoDispatchBelowADInplaceOrView not_recorded;
  const c10::DeviceGuard guard(device_);
  const c10::Storage made(c10::Storage::use_byte_size_t{}, static_cast<int64_t>(storage_.nbytes()),
                          c10::GetAllocator(device_.type()));
  tensor_on(made, cast_->type, cast_->layout).copy_(*Window(cast_->source));
  own_memory_ = std::move(made.mutable_data_ptr());
}

void ManagedStorage::store_cast() const {
  const UnwindableLock lock(mutex_);
  if (!cast_) return;
  if (leases_ == 0) remake_cast();
  if (id_ == TensorId::kNone) {
    id_ = check(engine().add({name_, dtype_, storage_.nbytes() / size_of(dtype_), role()}));
  }
  store_own_memory();
  if (leases_ == 0) own_memory_ = {};
  cast_.reset();
  is_cast_ = false;
}

void ManagedStorage::before_write() const {
  ++writes_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> casts;
  {
    const UnwindableLock lock(mutex_);
    casts = casts_;
    origin_ = nullptr;
  }
  for (const auto& cast : casts) {
    if (const auto alive = cast.lock()) of(alive.get())->store_cast();
  }
}

}  // namespace spillway::libtorch
