#include "tests/tier/device/back_end.h"
#include "tests/tier/device/simulated_device.h"

namespace spillway::testing::back_end {

int device_index() { return 0; }

void dawdle(DeviceStream stream, std::chrono::milliseconds duration) {
  simulated_gpu()->launch(simulated(stream), duration);
}

void finish(DeviceStream stream) { simulated_gpu()->finish(simulated(stream)); }

std::string take_violations() { return simulated_gpu()->take_violations(); }

}  // namespace spillway::testing::back_end
