#include "tests/device/cuda_stand_in.h"

#include <cstdio>
#include <utility>

using spillway::testing::cuda_stand_in;
using spillway::testing::CudaStandIn;
using spillway::testing::SimulatedGpu;

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
struct CUstream_st {
  int device;
  SimulatedGpu::Stream* stream;
};

struct CUevent_st {
  int device;
  std::shared_ptr<SimulatedGpu::Point> point;
};

namespace {

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

std::unique_ptr<CudaStandIn>& instance() {
  static auto stand_in = std::make_unique<CudaStandIn>();
  return stand_in;
}

SimulatedGpu& card(int device = current_device) {
  cuda_stand_in().has_context.at(device) = true;
  return cuda_stand_in().cards.at(device);
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

cudaError_t health(int device = current_device) {
  return card(device).healthy() ? cudaSuccess : fail(cudaErrorIllegalAddress);
}

// Runs `work` unless the device has failed, and counts the handles that it opened.
template <typename Work>
cudaError_t on(int device, const Work& work, int opened = 0) {
  if (const cudaError_t error = health(device); error != cudaSuccess) return error;
  work(card(device));
  cuda_stand_in().open_handles += opened;
  return cudaSuccess;
}

cudaError_t closed(int device) {
  --cuda_stand_in().open_handles;
  return health(device);
}

}  // namespace

namespace spillway::testing {

CudaStandIn& cuda_stand_in() { return *instance(); }

void reset_cuda_stand_in() {
  instance() = std::make_unique<CudaStandIn>();
  current_device = 0;
  last_error = cudaSuccess;
}

std::string CudaStandIn::take_violations() {
  return cards[0].take_violations() + cards[1].take_violations();
}

}  // namespace spillway::testing

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorIllegalAddress ? "an illegal address" : "an error of the stand-in";
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (cuda_stand_in().driver != cudaSuccess) return fail(cuda_stand_in().driver);
  *count = CudaStandIn::kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= CudaStandIn::kDevices) return fail(cudaErrorInvalidDevice);
  card(current_device = device);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int /*device*/) {
  std::snprintf(prop->name, sizeof(prop->name), "Stand-in");
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return on(current_device, [&](SimulatedGpu& gpu) {
    *free = gpu.memory().free_bytes;
    *total = gpu.memory().total_bytes;
  });
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  if (const cudaError_t error = health(); error != cudaSuccess) return error;
  *devPtr = card().allocate(size);
  if (*devPtr == nullptr) return fail(cudaErrorMemoryAllocation);
  ++cuda_stand_in().open_handles;
  return cudaSuccess;
}

cudaError_t cudaFree(void* devPtr) {
  card().free(static_cast<std::byte*>(devPtr));
  return closed(current_device);
}

// Without cudaHostRegisterPortable, memory is pinned for the current device alone.
cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned /*flags*/) {
  if (cuda_stand_in().registration != cudaSuccess) return fail(cuda_stand_in().registration);
  return on(
      current_device, [&](SimulatedGpu& gpu) { gpu.pin({static_cast<std::byte*>(ptr), size}); }, 1);
}

cudaError_t cudaHostUnregister(void* ptr) {
  card().unpin(ptr);
  return closed(current_device);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  const auto create = [&](SimulatedGpu& gpu) {
    if (flags != cudaStreamNonBlocking) gpu.violate("a stream serialises with the default stream");
    *pStream = new CUstream_st{current_device, gpu.create_stream()};
  };
  return on(current_device, create, 1);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::unique_ptr<CUstream_st> owned(stream);
  card(stream->device).destroy_stream(stream->stream);
  return closed(stream->device);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  card(stream->device).finish(stream->stream);
  return health(stream->device);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/,
                                  cudaStreamCaptureStatus* pCaptureStatus) {
  *pCaptureStatus = cuda_stand_in().capture;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return on(stream->device, [&](SimulatedGpu& gpu) {
    if (event->point) gpu.wait(stream->stream, event->point);
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  return on(stream->device, [&](SimulatedGpu& gpu) {
    gpu.launch(stream->stream, {}, [=](auto /*start*/) { fn(userData); });
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  using enum spillway::tier::Direction;
  const SimulatedGpu& own = card(stream->device);
  if (count > 0 && (own.owns(dst) != (kind != cudaMemcpyDeviceToHost) ||
                    own.owns(src) != (kind != cudaMemcpyHostToDevice))) {
    return fail(cudaErrorInvalidValue);
  }
  const auto direction = !own.owns(src) ? kUp : own.owns(dst) ? kWithin : kDown;
  return on(stream->device,
            [&](SimulatedGpu& gpu) { gpu.copy(stream->stream, direction, dst, src, count); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  const auto create = [&](SimulatedGpu& gpu) {
    if ((flags & cudaEventBlockingSync) == 0) gpu.violate("waiting for an event would spin");
    *event = new CUevent_st{current_device};
  };
  return on(current_device, create, 1);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return closed(std::unique_ptr<CUevent_st>(event)->device);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->device != stream->device) return fail(cudaErrorInvalidResourceHandle);
  return on(stream->device, [&](SimulatedGpu& gpu) { event->point = gpu.record(stream->stream); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (event->point) card(event->device).synchronize(*event->point);
  return health(event->device);
}
// NOLINTEND(readability-identifier-naming)
