// Linking this makes `open_device` open the simulated card.
//
// SIMULATED_GPU_SKIP=<n> in the environment leaves out every wait for the nth tier::Reason.
#pragma once

#include "tests/tier/device/simulated_gpu.h"

namespace spillway::testing {

const std::shared_ptr<SimulatedGpu>& simulated_gpu();
// For devices that are opened from now on. No other thread may be opening one.
void replace_simulated_gpu(const GpuModel& model);

inline SimulatedGpu::Stream* simulated(DeviceStream stream) {
  return static_cast<SimulatedGpu::Stream*>(stream.handle);
}

}  // namespace spillway::testing
