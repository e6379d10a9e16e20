// A stand-in for the CUDA runtime, on simulated cards. It has only the calls that Spillway may
// make, so one that synchronises a whole device does not link. It keeps these rules of the real
// one:
//
// - The current device is per thread and starts as 0. Setting it makes that device's context.
// - Memory, streams and events belong to the device that was current when they were made, and an
//   event is recorded only on a stream of its own device.
// - An event that was never recorded is complete, and a wait is for its latest record so far.
// - An error of a device is sticky, and host functions are skipped after it.
// - A failed call is also the thread's last error, until that is fetched.
//
// These are legal but defeat the purpose, and count as violations: a stream that serialises with
// the default one, an event that spins, and a copy that is not within one registered range.
#pragma once

#include <cuda_runtime_api.h>

#include "tests/device/simulated_gpu.h"

namespace spillway::testing {

struct CudaStandIn {
  static constexpr int kDevices = 2;

  std::string take_violations();

  std::array<SimulatedGpu, kDevices> cards{SimulatedGpu({}), SimulatedGpu({})};
  std::array<std::atomic<bool>, kDevices> has_context{};
  // What cudaGetDeviceCount and cudaHostRegister return.
  cudaError_t driver = cudaSuccess;
  cudaError_t registration = cudaSuccess;
  // Of every stream.
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  // Allocations, registrations, streams and events that have not been given back.
  std::atomic<int> open_handles = 0;
};

CudaStandIn& cuda_stand_in();
// As in a new process. Nothing may be open.
void reset_cuda_stand_in();

}  // namespace spillway::testing
