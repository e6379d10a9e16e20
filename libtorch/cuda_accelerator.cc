#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "libtorch/accelerator.h"

namespace spillway::libtorch {
namespace {

// The caching allocator runs these when its cache has no block for a request, before it asks the
// driver. It is the only hook that comes before a failure, and it is not told the size.
class MakeWay final : public c10::FreeMemoryCallback {
 public:
  explicit MakeWay(void (*make_way)(c10::DeviceIndex)) : make_way_(make_way) {}

  // True would say that the allocator's own cache has gained a block.
  bool Execute() override {
    // Freeing device memory would spoil a graph that is being captured.
    if (c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None) {
      make_way_(c10::cuda::current_device());
    }
    return false;
  }

 private:
  void (*make_way_)(c10::DeviceIndex);
};

}  // namespace

c10::DeviceType accelerator_type() { return c10::kCUDA; }

void watch_allocator(void (*make_way)(c10::DeviceIndex)) {
  c10::FreeCudaMemoryCallbacksRegistry()->Register(
      "spillway", [make_way] { return std::make_unique<MakeWay>(make_way); });
}

}  // namespace spillway::libtorch
