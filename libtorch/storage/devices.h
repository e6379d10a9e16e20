// Joins an engine to the device that LibTorch uses, through c10's device-generic interfaces.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "libtorch/platform/internals.h"
#include "libtorch/storage/runtime.h"

namespace spillway::libtorch {

// The CPU, or the accelerator.
bool is_supported(c10::Device device);
// The device as a tensor names it: the CPU without an index, and "cuda" as the current GPU.
c10::Device resolve_device(c10::Device device);
inline Tier tier_of(c10::Device device) { return device.is_cpu() ? Tier::kHost : Tier::kDevice; }

// Gives the engine that device, if it is not the CPU.
absl::Status use_device(const std::shared_ptr<Runtime>& runtime, c10::Device device);

// The current one of the calling thread, as LibTorch and as the engine know it.
c10::Stream stream_of(c10::Device device);
DeviceStream current_stream(c10::Device device);

// Has LibTorch return the device memory that it only caches.
void empty_cache(c10::Device device);
// The same after every engine on the card has let go of all that it can. That includes gradients on
// their way down, which are in LibTorch's memory.
void free_all_spare(c10::Device device);

// Makes the GPU current, which takes no call where it is the only one.
c10::OptionalDeviceGuard make_current(c10::Device device);

// Calls the engine with the device current and the thread's stream. If the engine finds no room,
// it is called once more after `free_all_spare`.
template <typename Call>
auto on_stream(c10::Device device, const Call& call) {
  const c10::OptionalDeviceGuard guard = make_current(device);
  auto result = call(current_stream(device));
  if (result.ok() || !absl::IsResourceExhausted(status_of(result))) return result;
  free_all_spare(device);
  return call(current_stream(device));
}

// A lease in the memory of the CPU or a GPU. On a GPU it is for the thread's current stream.
class PlacedLease {
 public:
  PlacedLease(c10::Device device, Engine& engine, std::span<const Range> ranges);
  PlacedLease(PlacedLease&& other) noexcept
      : device_(other.device_), lease_(std::exchange(other.lease_, std::nullopt)) {}
  PlacedLease& operator=(PlacedLease&&) = delete;
  ~PlacedLease();

  std::span<std::byte> bytes(size_t range = 0) const { return lease_->bytes(range); }
  float scale(size_t range) const { return lease_->scale(range); }

 private:
  c10::Device device_;
  std::optional<Lease> lease_;
};

// Reads or overwrites a tensor of the engine, with as many bytes at `data` on the device. It is
// ordered on the thread's stream, and waits for nothing.
void copy_within(c10::Device device, Engine& engine, TensorId id, Access access, std::byte* data);

// Bytes that someone else owns.
at::Tensor bytes_at(void* data, size_t bytes, c10::Device device);

}  // namespace spillway::libtorch
