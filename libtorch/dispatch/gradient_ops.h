// The operations with which LibTorch clips and unscales, for gradients of a model on a GPU. The
// engine knows each gradient's norm and can put off a factor, so none has to cross the link again.
// Each function returns the call's results, or nothing, having done nothing.
#pragma once

#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {

// While one exists, this thread's norms of gradients on the CPU come from the engine's sums, as on
// a GPU. Otherwise LibTorch reads them there, and so gives its very bits.
class NormsFromSums {
 public:
  NormsFromSums() { ++depth; }
  ~NormsFromSums() { --depth; }
  NormsFromSums(const NormsFromSums&) = delete;
  NormsFromSums& operator=(const NormsFromSums&) = delete;

  static bool is_on() { return depth > 0; }

 private:
  static inline thread_local int depth = 0;
};

// The L2 norms of whole gradients: norm, linalg_vector_norm and _foreach_norm.
Results measure_gradients(const Invocation& call);
// mul_ and _foreach_mul_, by one number from 0 to 1.
Results shrink_gradients(const Invocation& call);
// _amp_foreach_non_finite_check_and_unscale_.
Results unscale_gradients(const Invocation& call);

}  // namespace spillway::libtorch
