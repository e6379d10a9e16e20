#include "bench/link.h"
#include "tests/tier/device/simulated_device.h"

// 1/32 of PCIe 4.0 x16, so that two cores can copy what the link carries.
uint64_t spillway::bench::set_up_link() {
  constexpr uint64_t kScale = 32;
  testing::replace_simulated_gpu({.link_bytes_per_second = 25e9 / kScale,
                                  .latency = std::chrono::microseconds(2),
                                  .jitter = {},
                                  .poison = false});
  return kScale;
}
