// A stand-in for the CUDA runtime and driver, on simulated cards. It is a shared library whose
// functions take the place of the real ones in a program that links or preloads it. A function that
// it lacks reaches the real runtime, which fails for want of a driver.
//
// It keeps these rules of the real one:
//
// - The current device is per thread and starts as 0. Setting it makes that device's context.
// - Memory, streams and events belong to the device that was current when they were made, and an
//   event is recorded only on a stream of its own device.
// - An event that was never recorded is complete, and a wait is for its latest record so far.
// - An error of a device is sticky, and host functions are skipped after it.
// - A failed call is also the thread's last error, until that is fetched.
// - A copy's host memory is within one pinned range or outside all of them. In the second case a
//   copy to the host blocks.
// - Freeing memory waits for the whole card.
// - While a graph is being captured, a call that waits or allocates fails and spoils the capture,
//   unless its thread is in a capture mode that permits it.
//
// These are legal but defeat the purpose, and count as violations on streams that were made as
// Spillway makes its own: serialising with the default stream, waiting for an event that spins, and
// copying memory that is not pinned. It cannot run kernels, so launching one is a violation too. A
// process that ends with violations that nobody has fetched prints them and fails.
//
// STAND_IN_CARDS and STAND_IN_CARD_MIB set the number of cards and their size. With
// STAND_IN_PRINTS_WAITS=1, each wait for a whole card prints a line of JSON to standard output.
#pragma once

#include <cuda_runtime_api.h>

#include "tests/tier/device/simulated_gpu.h"

namespace spillway::testing {

struct CudaStandIn {
  CudaStandIn();

  std::string take_violations();
  // Runs `kernel` when the stream gets there, or adds it to the graph that the stream captures.
  void launch(cudaStream_t stream, std::function<void()> kernel);
  // Waits for the stream without counting that as a call of the program.
  void finish(cudaStream_t stream);

  std::deque<SimulatedGpu> cards;
  std::deque<std::atomic<bool>> has_context;
  // What cudaGetDeviceCount and cudaHostRegister return.
  cudaError_t driver = cudaSuccess;
  cudaError_t registration = cudaSuccess;
  // Allocations, registrations, streams and events that have not been given back.
  std::atomic<int> open_handles = 0;

  // Of all calls, and of those that wait for a whole card, for a stream and for an event.
  std::atomic<uint64_t> calls = 0;
  std::atomic<uint64_t> card_waits = 0;
  std::atomic<uint64_t> stream_waits = 0;
  std::atomic<uint64_t> event_waits = 0;
};

}  // namespace spillway::testing

// These have C names for Python's sake, and are null in a program that runs on a real GPU.
extern "C" {
[[gnu::weak]] spillway::testing::CudaStandIn* cuda_stand_in();
// As in a new process. Nothing may be open.
[[gnu::weak]] void reset_cuda_stand_in();
// A JSON object with the counts of all cards together. It lasts until the thread's next call.
[[gnu::weak]] const char* cuda_stand_in_counts();
// Likewise, one line for each violation since the last call.
[[gnu::weak]] const char* cuda_stand_in_violations();
}
