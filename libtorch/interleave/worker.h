// A thread that runs only while its caller waits for it, as a coroutine would.
#pragma once

#include <absl/functional/function_ref.h>

#include <functional>
#include <memory>

#include "core/threads.h"

namespace spillway::libtorch {

// Autograd keeps a backward pass in thread-local variables, so a real coroutine cannot serve. One
// worker runs many jobs, since cuBLAS, cuDNN and OpenMP build their caches for each thread.
class Worker {
 public:
  Worker();
  // It must have no job.
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // The job starts at the next `resume`, and must not throw.
  void assign(std::function<void()> job);
  // Lets the job run until it yields or ends, and says whether it has ended. It calls `meanwhile`,
  // which must not throw, every few hundredths of a second.
  bool resume(absl::FunctionRef<void()> meanwhile);
  // For the job. Returns at the next `resume`.
  void yield();

 private:
  struct State;

  const ForkWatch fork_watch_;
  std::unique_ptr<State> state_;
};

}  // namespace spillway::libtorch
