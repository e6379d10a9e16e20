#include "tests/libtorch/test_device.h"

std::optional<c10::Device> spillway::testing::find_test_device() { return c10::kCPU; }
