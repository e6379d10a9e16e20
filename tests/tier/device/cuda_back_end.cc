// For the real CUDA runtime and for its stand-in.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <thread>

#include "tests/cuda/stand_in.h"
#include "tests/tier/device/back_end.h"

namespace spillway::testing::back_end {
namespace {

using std::chrono::milliseconds;

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

}  // namespace

int device_index() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? std::max(count - 1, 0) : 0;
}

void dawdle(DeviceStream stream, milliseconds duration) {
  const auto sleep = [](void* argument) {
    std::this_thread::sleep_for(
        *std::unique_ptr<milliseconds>(static_cast<milliseconds*>(argument)));
  };
  check(cudaLaunchHostFunc(static_cast<cudaStream_t>(stream.handle), sleep,
                           new milliseconds(duration)));
}

void finish(DeviceStream stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream.handle)));
}

std::string take_violations() {
  return cuda_stand_in_violations != nullptr ? cuda_stand_in_violations() : "";
}

}  // namespace spillway::testing::back_end
