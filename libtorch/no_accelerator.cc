// Without CUDA in Spillway or in LibTorch, a tensor on a GPU is refused by the engine or cannot
// exist.

#include "libtorch/accelerator.h"

namespace spillway::libtorch {

c10::DeviceType accelerator_type() { return c10::kCUDA; }

void watch_allocator(void (* /*make_way*/)(c10::DeviceIndex)) {}

}  // namespace spillway::libtorch
