// The stand-in's memory on the card and on the host, and the copies between them.

#include <sys/mman.h>

#include <cstring>

#include "core/sizes.h"
#include "tests/cuda/objects.h"

using spillway::testing::SimulatedGpu;
using spillway::tier::Direction;
using namespace spillway::testing::cuda;

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

// What cudaMallocAsync takes from. It keeps what is freed, and can join any of that into a block.
struct CUmemPoolHandle_st {
  static constexpr uint64_t kPageBytes = 2 << 20;

  std::mutex mutex;
  int device = 0;
  uint64_t reserved_bytes = 0;
  uint64_t used_bytes = 0;
  std::map<const void*, uint64_t> blocks;
};

namespace {

CUmemPoolHandle_st& pool_of(int device) {
  static auto* const pools = new std::array<CUmemPoolHandle_st, 16>;
  CUmemPoolHandle_st& pool = pools->at(device);
  const std::lock_guard lock(pool.mutex);
  pool.device = device;
  return pool;
}

std::optional<int> card_of(const void* address) {
  for (int device = 0; const SimulatedGpu& gpu : cuda_stand_in()->cards) {
    if (gpu.owns(address)) return device;
    ++device;
  }
  return std::nullopt;
}

// The driver passes such memory through a pinned buffer of its own.
void copy_unpinned(CUstream_st& own, Direction direction, void* to, const void* from,
                   size_t bytes) {
  SimulatedGpu& gpu = card(own.device);
  if (own.strict) gpu.violate("a copy's host memory is not within one pinned range");
  std::vector<std::byte> buffer(bytes);
  if (direction == Direction::kUp) std::memcpy(buffer.data(), from, bytes);
  const auto kept = std::make_shared<std::vector<std::byte>>(std::move(buffer));
  gpu.copy_unchecked(own.stream, direction, direction == Direction::kUp ? to : kept->data(),
                     direction == Direction::kUp ? kept->data() : from, bytes);
  gpu.launch(own.stream, {}, [kept](auto /*start*/) {});
  if (direction == Direction::kUp) return;
  ++cuda_stand_in()->stream_waits;
  gpu.finish(own.stream);
  std::memcpy(to, kept->data(), bytes);
}

}  // namespace

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  RETURN_IF_FAILED(enter());
  const spillway::tier::DeviceMemory memory = card().memory();
  *free = memory.free_bytes;
  *total = memory.total_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  RETURN_IF_FAILED(enter_unsafe());
  *devPtr = card().allocate(size);
  if (*devPtr == nullptr) return fail(cudaErrorMemoryAllocation);
  ++cuda_stand_in()->open_handles;
  return cudaSuccess;
}

cudaError_t cudaFree(void* devPtr) {
  if (devPtr == nullptr) return enter();
  if (spoil_captures()) return fail(cudaErrorStreamCaptureUnsupported);
  const int device = card_of(devPtr).value();
  wait_for_card(device);
  card(device).free(static_cast<std::byte*>(devPtr));
  --cuda_stand_in()->open_handles;
  return enter(device);
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* memPool, int device) {
  *memPool = &pool_of(device);
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*memPool*/, cudaMemPoolAttr /*attr*/,
                                    void* /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t memPool, cudaMemPoolAttr attr, void* value) {
  const std::lock_guard lock(memPool->mutex);
  const bool used = attr == cudaMemPoolAttrUsedMemCurrent || attr == cudaMemPoolAttrUsedMemHigh;
  *static_cast<uint64_t*>(value) = used ? memPool->used_bytes : memPool->reserved_bytes;
  return cudaSuccess;
}

// Graphs own no memory here.
cudaError_t cudaDeviceGetGraphMemAttribute(int /*device*/, cudaGraphMemAttributeType /*attr*/,
                                           void* value) {
  *static_cast<uint64_t*>(value) = 0;
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t memPool, size_t minBytesToKeep) {
  const std::lock_guard lock(memPool->mutex);
  const uint64_t kept = spillway::round_up(std::max<uint64_t>(memPool->used_bytes, minBytesToKeep),
                                           CUmemPoolHandle_st::kPageBytes);
  const uint64_t spare = spillway::minus_or_zero(memPool->reserved_bytes, kept);
  card(memPool->device).give_back(spare);
  memPool->reserved_bytes -= spare;
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** devPtr, size_t size, cudaStream_t hStream) {
  const int device = resolve(hStream).device;
  RETURN_IF_FAILED(enter(device));
  CUmemPoolHandle_st& pool = pool_of(device);
  const std::lock_guard lock(pool.mutex);
  const uint64_t lacking = spillway::round_up(
      spillway::minus_or_zero(pool.used_bytes + size, pool.reserved_bytes), pool.kPageBytes);
  if (!card(device).take(lacking)) return fail(cudaErrorMemoryAllocation);
  pool.reserved_bytes += lacking;
  std::byte* const address = card(device).reserve(size);
  card(device).map(address, size);
  pool.used_bytes += pool.blocks[*devPtr = address] = size;
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* devPtr, cudaStream_t hStream) {
  const int device = card_of(devPtr).value();
  CUmemPoolHandle_st& pool = pool_of(device);
  cuda_stand_in()->launch(hStream, [=] { card(device).unmap(static_cast<std::byte*>(devPtr)); });
  const std::lock_guard lock(pool.mutex);
  pool.used_bytes -= pool.blocks.extract(devPtr).mapped();
  return enter(device);
}

// Without cudaHostRegisterPortable, memory is pinned for the current device alone.
cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned /*flags*/) {
  if (cuda_stand_in()->registration != cudaSuccess) return fail(cuda_stand_in()->registration);
  RETURN_IF_FAILED(enter_unsafe());
  card().pin({static_cast<std::byte*>(ptr), size});
  ++cuda_stand_in()->open_handles;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* ptr) {
  if (spoil_captures()) return fail(cudaErrorStreamCaptureUnsupported);
  card().unpin(ptr);
  --cuda_stand_in()->open_handles;
  return enter();
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  RETURN_IF_FAILED(enter_unsafe());
  *pHost = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*pHost == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  for (SimulatedGpu& gpu : cuda_stand_in()->cards) gpu.pin({static_cast<std::byte*>(*pHost), size});
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* ptr) {
  RETURN_IF_FAILED(enter_unsafe());
  wait_for_card(current_device());
  uint64_t bytes = 0;
  for (SimulatedGpu& gpu : cuda_stand_in()->cards) bytes = gpu.unpin(ptr);
  munmap(ptr, bytes);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  *attributes = {};
  const std::optional<int> device = card_of(ptr);
  attributes->device = device.value_or(current_device());
  const bool pinned = cuda_stand_in()->cards.at(current_device()).pinning_of(ptr, 1) ==
                      SimulatedGpu::Pinning::kWithinOne;
  attributes->type = device   ? cudaMemoryTypeDevice
                     : pinned ? cudaMemoryTypeHost
                              : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  CUstream_st& own = resolve(stream);
  SimulatedGpu& gpu = card(own.device);
  if (count > 0 && (gpu.owns(dst) != (kind != cudaMemcpyDeviceToHost) ||
                    gpu.owns(src) != (kind != cudaMemcpyHostToDevice))) {
    return fail(cudaErrorInvalidValue);
  }
  RETURN_IF_FAILED(enter(own.device));
  using enum Direction;
  const Direction direction = !gpu.owns(src) ? kUp : gpu.owns(dst) ? kWithin : kDown;
  switch (direction == kWithin ? SimulatedGpu::Pinning::kWithinOne
                               : gpu.pinning_of(direction == kUp ? src : dst, count)) {
    case SimulatedGpu::Pinning::kWithinOne:
      submit(stream,
             [=, &gpu](SimulatedGpu::Stream* on) { gpu.copy(on, direction, dst, src, count); });
      return cudaSuccess;
    case SimulatedGpu::Pinning::kNone:
      copy_unpinned(own, direction, dst, src, count);
      return cudaSuccess;
    default:
      return fail(cudaErrorInvalidValue);
  }
}

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  if (kind != cudaMemcpyDeviceToDevice) return fail(cudaErrorNotSupported);
  if (width > dpitch || width > spitch) return fail(cudaErrorInvalidPitchValue);
  SimulatedGpu& gpu = card(resolve(stream).device);
  RETURN_IF_FAILED(enter(resolve(stream).device));
  submit(stream, [=, &gpu](SimulatedGpu::Stream* on) {
    gpu.copy_rows(on, {static_cast<std::byte*>(dst), dpitch, static_cast<const std::byte*>(src),
                       spitch, width, height});
  });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  SimulatedGpu& gpu = card(resolve(stream).device);
  cuda_stand_in()->launch(stream,
                          [=, &gpu] { std::memset(gpu.view(devPtr, count), value, count); });
  return enter(resolve(stream).device);
}
// NOLINTEND(readability-identifier-naming)
