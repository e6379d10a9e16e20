#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "core/sizes.h"
#include "libtorch/platform/accelerator.h"
#include "libtorch/platform/cuda_forwarding.h"

namespace spillway::libtorch {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

// The most that the allocator takes of the card for one request that its cache cannot serve.
uint64_t segment_bytes(uint64_t bytes) {
  return round_up(bytes, Bytes::mib(bytes <= Bytes::mib(1).count() ? 2 : 20).count());
}

thread_local uint64_t requested_bytes = 0;

// The caching allocator runs these when its cache has no block for a request, before it asks the
// driver. It does not tell them the size.
class OnCacheMiss final : public c10::FreeMemoryCallback {
 public:
  explicit OnCacheMiss(Neighbour neighbour) : neighbour_(neighbour) {}

  // True makes the allocator look in its cache again, where gradients may have come back.
  bool Execute() override {
    return neighbour_.make_way(c10::cuda::current_device(), segment_bytes(requested_bytes)) > 0;
  }

 private:
  const Neighbour neighbour_;
};

// LibTorch has no hook that knows the size of a request or can repeat one, so this stands in front
// of its allocator.
class SharingAllocator final : public forwarding::Allocator {
 public:
  SharingAllocator(CUDAAllocator& allocator, Neighbour neighbour)
      : forwarding::Allocator(allocator),
        neighbour_(neighbour),
        pooled_(allocator.name() == "cudaMallocAsync") {}

  c10::DataPtr allocate(size_t bytes) override {
    return with_room(bytes, [&] { return inner.allocate(bytes); });
  }
  void* raw_alloc(size_t bytes) override {
    return with_room(bytes, [&] { return inner.raw_alloc(bytes); });
  }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    return with_room(bytes, [&] { return inner.raw_alloc_with_stream(bytes, stream); });
  }

 private:
  template <typename Allocate>
  std::invoke_result_t<Allocate> with_room(uint64_t bytes, const Allocate& allocate) {
    requested_bytes = bytes;
    if (pooled_ && bytes > 0) make_way_for_pool(bytes);
    for (uint64_t coming = segment_bytes(bytes);; coming *= 2) {
      try {
        return allocate();
      } catch (const c10::OutOfMemoryError& error) {
        // The driver's figure for what is free was too hopeful, or the request cannot be met at
        // all.
        const c10::DeviceIndex device = c10::cuda::current_device();
        while (coming < kBeyondAnyCard && neighbour_.make_way(device, coming) == 0) coming *= 2;
        TORCH_CHECK_WITH(OutOfMemoryError, coming < kBeyondAnyCard, error.msg(),
                         neighbour_.explain(device));
      }
    }
  }

  // The driver's pool runs no callbacks. It can join any of its free pages into a block, so it
  // grows only if those are too few.
  void make_way_for_pool(uint64_t bytes) {
    const c10::DeviceIndex device = c10::cuda::current_device();
    const auto stats = inner.getDeviceStats(device);
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const auto idle = static_cast<uint64_t>(stats.reserved_bytes[kAll].current -
                                            stats.allocated_bytes[kAll].current);
    if (bytes > idle) neighbour_.make_way(device, segment_bytes(bytes - idle));
  }

  const Neighbour neighbour_;
  const bool pooled_;
};

}  // namespace

void watch_allocator(Neighbour neighbour) {
  c10::FreeCudaMemoryCallbacksRegistry()->Register(
      "spillway", [neighbour] { return std::make_unique<OnCacheMiss>(neighbour); });
  // Never destroyed, since tensors refer to it.
  auto* const sharing = new SharingAllocator(*caching::get(), neighbour);
  caching::allocator = sharing;
  c10::SetAllocator(c10::kCUDA, sharing);
}

bool is_capturing() {
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

}  // namespace spillway::libtorch
