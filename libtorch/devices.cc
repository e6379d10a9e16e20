#include "libtorch/devices.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "libtorch/accelerator.h"

namespace spillway::libtorch {
namespace {

void make_way(c10::DeviceIndex index) {
  for (const auto& runtime : Runtime::all()) {
    if (runtime->device_index == index) runtime->engine.release_device_memory();
  }
}

}  // namespace

bool is_supported(c10::Device device) {
  return device.is_cpu() || device.type() == accelerator_type();
}

absl::Status use_device(const std::shared_ptr<Runtime>& runtime, c10::Device device) {
  if (device.is_cpu() || runtime->device_index == device.index()) return absl::OkStatus();
  SPILLWAY_RETURN_IF_ERROR(runtime->engine.use_device(device.index()));
  [[maybe_unused]] static const bool watching = (watch_allocator(&make_way), true);
  const c10::DeviceGuard guard(device);
  const UnwindableLock lock(runtime->mutex);
  if (runtime->device_index < 0) runtime->size_device_tiles();
  runtime->device_index = device.index();
  return absl::OkStatus();
}

DeviceStream current_stream(c10::Device device) {
  return {c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle()};
}

void empty_cache(c10::Device device) { c10::getDeviceAllocator(device.type())->emptyCache(); }

void copy_within(c10::Device device, Engine& engine, TensorId id, Access access, std::byte* data) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const c10::DeviceGuard guard(device);
  const Lease lease = check(
      on_stream(device, [&](DeviceStream stream) { return engine.lease(id, access, stream); }));
  const at::Tensor stored = bytes_at(lease.bytes().data(), lease.bytes().size(), device);
  const at::Tensor other = bytes_at(data, lease.bytes().size(), device);
  access == Access::kRead ? other.copy_(stored) : stored.copy_(other);
}

at::Tensor bytes_at(void* data, size_t bytes, c10::Device device) {
  return tensor_on(c10::Storage(c10::Storage::use_byte_size_t{}, bytes, at::DataPtr(data, device)),
                   c10::kByte, {static_cast<int64_t>(bytes), 1});
}

}  // namespace spillway::libtorch
