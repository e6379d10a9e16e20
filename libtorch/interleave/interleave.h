// Offload::interleave.
#pragma once

#include <absl/functional/function_ref.h>

#include "libtorch/storage/runtime.h"

namespace spillway::libtorch {

// What a language in front of this layer adds. Each function that takes an index is called when its
// namesake in ProcessState is, and may throw.
class Frontend {
 public:
  virtual ~Frontend() = default;

  // On the caller's thread, now and then. What it throws ends all micro-batches.
  virtual void check_interrupts() {}

  virtual void enter(size_t /*index*/) {}
  virtual void leave(size_t /*index*/) {}
  virtual void fork(size_t /*index*/) {}
  virtual void end(size_t /*index*/) {}
};

struct Work {
  absl::FunctionRef<void(size_t)> run;
  // The same for calls that run the same code, which learn from each other.
  uint64_t kind = 0;
};

void interleave(Runtime& runtime, size_t count, const Work& work, Frontend& frontend);

}  // namespace spillway::libtorch
