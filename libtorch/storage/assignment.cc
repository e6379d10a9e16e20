#include "libtorch/storage/assignment.h"

#include <ATen/EmptyTensor.h>

#include "libtorch/storage/adoption.h"
#include "libtorch/storage/building.h"
#include "libtorch/storage/gradients.h"
#include "libtorch/storage/tiles.h"

namespace spillway::libtorch {
namespace {

uint64_t moment_of(const at::Tensor& source) {
  return source.defined() ? ManagedStorage::of(source)->masters_moment() : 0;
}

// Points `values` at a managed copy of itself.
void replace_with_copy(const at::Tensor& values, const ManagedStorage& like, Purpose purpose) {
  const at::Tensor copy =
      ManagedStorage::zeros(like.runtime(), dense_like(values), values.scalar_type(),
                            values.device(), like.name(), purpose);
  copy_by_tiles(split(copy), copy, values);
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  values.set_data(copy);
}

bool can_be_managed(const at::Tensor& values) {
  return is_dense(values) && is_supported(values.device());
}

// The tensor is about to be one of their aliases.
void adopt_values(const ManagedStorage& old, const at::Tensor& tensor, const at::Tensor& values) {
  ManagedStorage* const given = ManagedStorage::of(values);
  if (given != nullptr && given->runtime() != old.runtime()) return;
  const DifferingWrites differing(DifferingWrites::kUntilBackward);
  if (given != nullptr && given->role() != Role::kParameter)
    return replace_with_copy(values, old, {Role::kParameter, old.shared()});
  if (values.numel() == 0) {
    // It has no bytes to move, and shows what the next assignment has to do.
    if (given == nullptr) {
      ManagedStorage::enrol(old.runtime(), *values.storage().unsafeGetStorageImpl(),
                            values.scalar_type(), old.name(), {Role::kParameter, old.shared()});
    }
    return tag(values);
  }
  if (given != nullptr && given->is_result()) given->rename(old.name());
  Adoption adoption(old.runtime());
  ManagedStorage& storage = *adoption.add(values, old.name(), old.shared());
  if (values.is_view()) storage.admit(values._base());
  storage.admit(tensor);
  adoption.commit();
}

}  // namespace

void keep_managed(const at::Tensor& tensor, const at::Tensor& values) {
  ManagedStorage* const old = ManagedStorage::of(tensor);
  if (old == nullptr || !can_be_managed(values) || share_storage(tensor, values)) {
    return;
  }
  const c10::NoGradGuard no_grad;
  if (old->role() == Role::kGradient && ManagedStorage::of(values) == nullptr &&
      values.numel() > 0 && dtype_of(values.scalar_type()) != DType::kByte &&
      values.storage().unique()) {
    replace_with_copy(values, *old, {Role::kGradient});
  }
  if (old->role() != Role::kParameter) return;
  // What is made within a build enters the store by itself.
  if (Building::current() == nullptr) adopt_values(*old, tensor, values);
  ManagedStorage* const next = ManagedStorage::of(values);
  if (next == nullptr || next->role() != Role::kParameter) return;
  old->hand_over(tensor, *next);
  // One rank alone may be the next to need them, and they take all ranks to write.
  if (next->shared()) next->settle_masters(tensor, values);
}

void manage_in_place_of(const at::Tensor& tensor, const at::Tensor& values) {
  const ManagedStorage* const old = ManagedStorage::of(tensor);
  if (old == nullptr || !can_be_managed(values) || Building::current() != nullptr) return;
  const c10::NoGradGuard no_grad;
  adopt_values(*old, values, values);
}

uint64_t ManagedStorage::next_moment() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

void ManagedStorage::note_masters(uint64_t moment) {
  if (size_of(dtype_) == sizeof(uint16_t)) masters_moment_ = moment;
  Heirs outdated;
  const UnwindableLock lock(mutex_);
  outdated.swap(heirs_);
}

// The masters are copied only when they are needed, since weights are often swapped out and back.
void ManagedStorage::hand_over(const at::Tensor& tensor, ManagedStorage& next) {
  if (lowest_tier_ < next.lowest_tier_) next.set_lowest_tier(lowest_tier_);
  at::Tensor source;
  {
    const UnwindableLock lock(mutex_);
    if (auto node = heirs_.extract(tensor.unsafeGetTensorImpl())) source = node.mapped().source;
  }
  if (masters_moment_ > moment_of(source)) source = view_of(tensor, tensor);
  if (moment_of(source) <= next.masters_moment_) return;
  const UnwindableLock lock(next.mutex_);
  next.heirs_.try_emplace(tensor.unsafeGetTensorImpl(),
                          Heir{WeakTensor(tensor.getIntrusivePtr()), source});
}

void ManagedStorage::settle_masters(const at::Tensor& coming, const at::Tensor& as) {
  Heirs heirs;
  {
    const UnwindableLock lock(mutex_);
    heirs = heirs_;
  }
  for (const auto& [impl, heir] : heirs) {
    const auto alive = heir.tensor.lock();
    const at::Tensor tensor = impl == coming.unsafeGetTensorImpl() ? as
                              : alive                              ? at::Tensor(alive)
                                                                   : at::Tensor();
    // In another dtype it may yet be converted back.
    if (of(tensor) == this && tensor.dtype() != heir.source.dtype()) continue;
    if (of(tensor) == this) copy_masters(tensor, heir.source);
    const UnwindableLock lock(mutex_);
    heirs_.erase(impl);
  }
}

void write_masters(const at::Tensor& target, const at::Tensor& masters) {
  const ManagedStorage& storage = *ManagedStorage::of(target);
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const at::Tensor in_order =
      at::Tensor(at::detail::empty_strided_cpu(target.sizes(), target.strides(), c10::kFloat))
          .copy_(masters);
  check(storage.engine().write_masters(
      storage.id(), {in_order.const_data_ptr<float>(), static_cast<size_t>(in_order.numel())},
      target.storage_offset()));
}

void copy_masters(const at::Tensor& target, const at::Tensor& source) {
  const ManagedStorage* const from = ManagedStorage::of(source);
  ManagedStorage* const to = ManagedStorage::of(target);
  if (from == nullptr || to == nullptr || !from->has_masters() ||
      target.dtype() != source.dtype() || to->dtype() != from->dtype() ||
      target.sizes() != source.sizes() || !source.is_non_overlapping_and_dense() ||
      !target.is_non_overlapping_and_dense()) {
    return;
  }
  // Elements that change their places are few, as in a convolution, and are reordered in memory.
  const bool in_order = same_layout(source.sizes(), source.strides(), target);
  const int64_t length = in_order
                             ? static_cast<int64_t>(from->runtime()->chunk_bytes / sizeof(uint16_t))
                             : source.numel();
  for (int64_t at = 0; at < source.numel(); at += length) {
    const at::Tensor masters =
        at::detail::empty_cpu({std::min(length, source.numel() - at)}, c10::kFloat);
    const std::span values(masters.mutable_data_ptr<float>(), masters.numel());
    check(from->engine().read_last_masters(from->id(), values, source.storage_offset() + at));
    if (in_order) {
      check(to->engine().write_masters(to->id(), values, target.storage_offset() + at));
    } else {
      write_masters(target, view_of(masters, {source.sizes(), source.strides()}));
    }
  }
  to->note_inherited_masters(from->masters_moment());
}

}  // namespace spillway::libtorch
