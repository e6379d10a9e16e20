// The functions of the CUDA runtime, from wherever the process has it.
#pragma once

#include <absl/status/statusor.h>
#include <cuda_runtime_api.h>

// clang-format off
#define SPILLWAY_CUDA_FUNCTIONS(EACH)                                                           \
  EACH(cudaDeviceSynchronize) EACH(cudaEventCreateWithFlags) EACH(cudaEventDestroy)             \
  EACH(cudaEventRecord) EACH(cudaEventSynchronize) EACH(cudaFree) EACH(cudaGetDevice)           \
  EACH(cudaGetDeviceCount) EACH(cudaGetDeviceProperties) EACH(cudaGetErrorString)               \
  EACH(cudaGetLastError) EACH(cudaHostRegister) EACH(cudaHostUnregister) EACH(cudaMalloc)       \
  EACH(cudaMemGetInfo) EACH(cudaMemcpy2DAsync) EACH(cudaMemcpyAsync) EACH(cudaSetDevice)        \
  EACH(cudaStreamCreateWithFlags) EACH(cudaStreamDestroy) EACH(cudaStreamIsCapturing)           \
  EACH(cudaStreamWaitEvent) EACH(cudaThreadExchangeStreamCaptureMode) EACH(cudaMemsetAsync)
// clang-format on

namespace spillway::tier {

// Spillway links no runtime, so that one build starts on any machine. It shares the one that the
// program or its torch has, and loads one only if there is none.
struct CudaLibrary {
  // kUnavailable if there is none to be loaded either.
  static const absl::StatusOr<CudaLibrary>& find();

  // NOLINTNEXTLINE(bugprone-macro-parentheses): it is a name.
#define SPILLWAY_POINTER_TO(name) decltype(&::name) name = nullptr;
  SPILLWAY_CUDA_FUNCTIONS(SPILLWAY_POINTER_TO)
#undef SPILLWAY_POINTER_TO
};

}  // namespace spillway::tier
