// What a thread has to take over from another, so that LibTorch behaves the same on it.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <absl/functional/function_ref.h>

#include <cfenv>

#include "libtorch/autograd/journal.h"

namespace spillway::libtorch {

class ThreadState {
 public:
  // That of the calling thread.
  explicit ThreadState(Runtime& runtime);

  // Calls `body` in that state, except that backward passes run on the thread that starts them.
  // Autograd would otherwise run all of a GPU's on one thread, where they could not take turns.
  void run(absl::FunctionRef<void()> body) const;

 private:
  Runtime& runtime_;
  at::ThreadLocalState libtorch_;
  Journal* const journal_ = Journal::current();
  const c10::Stream stream_ = stream_of(runtime_.device());
  int autocast_nesting_ = 0;
  bool autocast_caches_ = true;
  std::fenv_t floating_point_{};
};

}  // namespace spillway::libtorch
