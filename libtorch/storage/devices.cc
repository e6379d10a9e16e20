#include "libtorch/storage/devices.h"

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "libtorch/platform/accelerator.h"
#include "libtorch/storage/announcements.h"

namespace spillway::libtorch {
namespace {

uint64_t make_way(c10::DeviceIndex index, uint64_t coming_bytes) {
  uint64_t freed_bytes = 0;
  for (const auto& runtime : Runtime::all()) {
    if (runtime->device_index == index)
      freed_bytes += runtime->engine.release_device_memory(Bytes(coming_bytes)).count();
  }
  return freed_bytes;
}

std::string explain_full_card(c10::DeviceIndex index) {
  std::string text;
  for (const auto& runtime : Runtime::all()) {
    if (runtime->device_index != index) continue;
    const Config config = runtime->engine.config();
    text += c10::str("\nspillway: the card is too small for this step. Spillway holds ",
                     to_string(Bytes(runtime->engine.stats().device.used_bytes)), " of it",
                     config.device_budget ? " under its device_budget, so lower that, "
                                          : " and has given up all that it can, so ",
                     "use a smaller batch",
                     runtime->activations.may_spill(Tier::kDevice) ? "" : ", set spill_activations",
                     " or recompute activations (gradient checkpointing)");
  }
  return text;
}

}  // namespace

bool is_supported(c10::Device device) { return device.is_cpu() || device.is_cuda(); }

c10::Device resolve_device(c10::Device device) {
  if (device.is_cpu()) return c10::kCPU;
  if (device.has_index() || !is_supported(device)) return device;
  // The engine says best why there is no GPU at all.
  const bool present = c10::impl::hasDeviceGuardImpl(device.type()) &&
                       c10::impl::VirtualGuardImpl(device.type()).deviceCount() > 0;
  return present ? c10::impl::VirtualGuardImpl(device.type()).getDevice()
                 : c10::Device(device.type(), 0);
}

absl::Status use_device(const std::shared_ptr<Runtime>& runtime, c10::Device device) {
  if (device.is_cpu() || runtime->device_index == device.index()) return absl::OkStatus();
  SPILLWAY_RETURN_IF_ERROR(runtime->engine.use_device(device.index()));
  if (!at::hasCUDA()) {
    return absl::UnavailableError(
        "LibTorch has no CUDA in this program; use a CUDA build of it, and link LibTorch::cuda");
  }
  at::globalContext().lazyInitDevice(c10::kCUDA);
  [[maybe_unused]] static const bool watching =
      (watch_allocator({&make_way, &explain_full_card}), true);
  const c10::DeviceGuard guard(device);
  announce_device(*runtime);
  const UnwindableLock lock(runtime->mutex);
  if (runtime->device_index < 0) runtime->size_device_tiles();
  runtime->device_index = device.index();
  return absl::OkStatus();
}

c10::OptionalDeviceGuard make_current(c10::Device device) {
  static const bool is_alone = c10::impl::VirtualGuardImpl(device.type()).deviceCount() == 1;
  return c10::OptionalDeviceGuard(is_alone ? std::nullopt : std::optional(device));
}

c10::Stream stream_of(c10::Device device) {
  return device.is_cpu() ? c10::Stream(c10::Stream::DEFAULT, device)
                         : c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

DeviceStream current_stream(c10::Device device) { return {stream_of(device).native_handle()}; }

PlacedLease::PlacedLease(c10::Device device, Engine& engine, std::span<const Range> ranges)
    : device_(device),
      lease_(check(device.is_cpu() ? engine.lease(ranges)
                                   : on_stream(device, [&](DeviceStream stream) {
                                       return engine.lease(ranges, stream);
                                     }))) {}

// With another device current, ending it would make a context there.
PlacedLease::~PlacedLease() {
  if (!lease_ || device_.is_cpu()) return;
  const c10::OptionalDeviceGuard guard = make_current(device_);
  lease_.reset();
}

void empty_cache(c10::Device device) { c10::getDeviceAllocator(device.type())->emptyCache(); }

void free_all_spare(c10::Device device) {
  make_way(device.index(), kBeyondAnyCard);
  empty_cache(device);
}

void copy_within(c10::Device device, Engine& engine, TensorId id, Access access, std::byte* data) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const Range range{id, access};
  const PlacedLease lease(device, engine, {&range, 1});
  const at::Tensor stored = bytes_at(lease.bytes().data(), lease.bytes().size(), device);
  const at::Tensor other = bytes_at(data, lease.bytes().size(), device);
  access == Access::kRead ? other.copy_(stored) : stored.copy_(other);
}

at::Tensor bytes_at(void* data, size_t bytes, c10::Device device) {
  return tensor_on(c10::Storage(c10::Storage::use_byte_size_t{}, bytes, at::DataPtr(data, device)),
                   c10::kByte, {static_cast<int64_t>(bytes), 1});
}

}  // namespace spillway::libtorch
