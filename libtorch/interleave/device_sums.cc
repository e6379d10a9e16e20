#include "libtorch/interleave/device_sums.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/StreamGuard.h>

namespace spillway::libtorch {

bool DeviceSums::add(const at::Tensor& part, const at::Tensor& values, bool lends,
                     bool more_follow) {
  const ManagedStorage& gradient = *stored(part);
  if (part.is_cpu() || gradient.shared()) return false;
  const c10::Stream stream = stream_of(part.device());
  const bool is_whole = values.device() == part.device() && covers_storage(part);
  if (const auto found = sums_.find(gradient.id());
      found != sums_.end() && (!is_whole || found->second.stream != stream)) {
    end(part);
  }
  if (!is_whole || gradient.tiled()) return false;

  const at::AutoDispatchBelowADInplaceOrView not_recorded;
  const at::Tensor flat = view_of(values, {values.numel(), 1, values.storage_offset()});
  const bool widens =
      gradient.runtime()->config.accumulate_in_fp32 && part.scalar_type() != c10::kFloat;
  if (const auto found = sums_.find(gradient.id()); found != sums_.end()) {
    at::Tensor& sum = found->second.values;
    if (widens) sum = sum.to(c10::kFloat);
    sum.add_(flat);
  } else if (!more_follow) {
    return false;
  } else if (!check(gradient.engine().has_values(gradient.id()))) {
    const bool is_own = lends && ManagedStorage::of(values) == nullptr;
    sums_.emplace(gradient.id(), Sum{part.storage(), is_own ? flat : flat.clone(), stream});
  } else {
    // A lease would show the host's fp32 sum rounded.
    if (widens) return false;
    const at::Tensor sum = at::empty_like(flat);
    copy_within(part.device(), gradient.engine(), gradient.id(), Access::kRead,
                static_cast<std::byte*>(sum.mutable_data_ptr()));
    sums_.emplace(gradient.id(), Sum{part.storage(), sum.add_(flat), stream});
  }
  if (!more_follow) end(part);
  return true;
}

void DeviceSums::end(const at::Tensor& gradient) {
  const ManagedStorage* const storage = stored(gradient);
  if (storage == nullptr || storage->role() != Role::kGradient) return;
  const auto found = sums_.find(storage->id());
  if (found != sums_.end() &&
      found->second.gradient.unsafeGetStorageImpl() == gradient.storage().unsafeGetStorageImpl()) {
    hand_in(sums_.extract(found).mapped());
  }
}

void DeviceSums::end_all() {
  while (!sums_.empty()) hand_in(sums_.extract(sums_.begin()).mapped());
}

void DeviceSums::hand_in(const Sum& sum) {
  const ManagedStorage& gradient = *ManagedStorage::of(sum.gradient.unsafeGetStorageImpl());
  const c10::StreamGuard on_its_stream(sum.stream);
  const std::span bytes(static_cast<const std::byte*>(sum.values.const_data_ptr()),
                        sum.values.nbytes());
  check(gradient.engine().replace(gradient.id(), bytes, current_stream(sum.stream.device()),
                                  std::make_shared<c10::Storage>(sum.values.storage())));
}

}  // namespace spillway::libtorch
