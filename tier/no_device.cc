#include "tier/device.h"

namespace spillway::tier {

absl::StatusOr<std::unique_ptr<Device>> open_device(int /*index*/) {
  return absl::UnavailableError(
      "there is no GPU: Spillway was built without CUDA; install the CUDA Toolkit and build again");
}

}  // namespace spillway::tier
