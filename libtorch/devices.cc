#include "libtorch/devices.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "core/mutex.h"
#include "core/status.h"
#include "libtorch/accelerator.h"

namespace spillway::libtorch {
namespace {

struct Users {
  Mutex mutex;
  std::vector<std::weak_ptr<Runtime>> runtimes ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since LibTorch may allocate until the process ends.
Users& users() {
  static auto* const instance = new Users;
  return *instance;
}

void make_way(c10::DeviceIndex index) {
  std::vector<std::weak_ptr<Runtime>> runtimes;
  {
    Users& all = users();
    const MutexLock lock(all.mutex);
    runtimes = all.runtimes;
  }
  for (const auto& weak : runtimes) {
    const std::shared_ptr<Runtime> runtime = weak.lock();
    if (runtime && runtime->device_index == index) runtime->engine.release_device_memory();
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
  if (runtime->device_index.exchange(device.index()) >= 0) return absl::OkStatus();
  Users& all = users();
  const MutexLock lock(all.mutex);
  std::erase_if(all.runtimes, [](const auto& weak) { return weak.expired(); });
  all.runtimes.push_back(runtime);
  return absl::OkStatus();
}

DeviceStream current_stream(c10::Device device) {
  return {c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle()};
}

void empty_cache(c10::Device device) { c10::getDeviceAllocator(device.type())->emptyCache(); }

at::Tensor tensor_on(c10::Storage storage, c10::ScalarType type) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(type, c10::kStrided, storage.device()));
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                  c10::scalarTypeToTypeMeta(type));
}

at::Tensor bytes_at(void* data, size_t bytes, c10::Device device) {
  at::Tensor tensor = tensor_on(
      c10::Storage(c10::Storage::use_byte_size_t{}, bytes, at::DataPtr(data, device)), c10::kByte);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(bytes)});
  return tensor;
}

}  // namespace spillway::libtorch
