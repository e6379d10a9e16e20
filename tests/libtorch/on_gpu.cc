#include <ATen/Context.h>

#include "tests/libtorch/test_device.h"
#include "tests/tier/device/back_end.h"

std::optional<c10::Device> spillway::testing::find_test_device() {
  static const auto device = []() -> std::optional<c10::Device> {
    if (!at::hasCUDA()) return std::nullopt;
    // The tests compare bits, and fp32 results to rounding.
    at::globalContext().setDeterministicCuDNN(true);
    at::globalContext().setAllowTF32CuDNN(false);
    return c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(back_end::device_index()));
  }();
  return device;
}
