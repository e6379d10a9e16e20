// What the parts of the stand-in share.
#pragma once

#include "tests/cuda/stand_in.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
struct CUgraph_st {
  using Work = std::function<void(spillway::testing::SimulatedGpu::Stream*)>;

  std::vector<Work> nodes;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
  uint64_t id = 0;
  std::atomic<bool> spoiled = false;
};

struct CUstream_st {
  int device;
  spillway::testing::SimulatedGpu::Stream* stream;
  bool strict = false;  // made as Spillway makes its own
  std::atomic<CUgraph_st*> capture = nullptr;
};
// NOLINTEND(readability-identifier-naming)

namespace spillway::testing::cuda {

int current_device();
SimulatedGpu& card(int device = current_device());
// The default stream of the current device, for the handles that stand for it.
CUstream_st& resolve(cudaStream_t stream);

// Makes it the thread's last error.
cudaError_t fail(cudaError_t error);
// Counts a call, which fails if the device has.
cudaError_t enter(int device = current_device());
// The same for a call that waits or allocates, which a capture may forbid.
cudaError_t enter_unsafe(int device = current_device());
// Spoils the captures that forbid this thread such a call, and says whether there were any.
bool spoil_captures();

// Gives the stream the work, or adds it to the graph that the stream captures.
void submit(cudaStream_t stream, CUgraph_st::Work work);
void wait_for_card(int device);

}  // namespace spillway::testing::cuda

#define RETURN_IF_FAILED(call) \
  if (const cudaError_t failure = (call); failure != cudaSuccess) return failure
