// Without CUDA in Spillway or in LibTorch, a tensor on a GPU is refused by the engine or cannot
// exist.

#include "libtorch/platform/accelerator.h"

namespace spillway::libtorch {

void watch_allocator(Neighbour /*neighbour*/) {}

bool is_capturing() { return false; }

}  // namespace spillway::libtorch
