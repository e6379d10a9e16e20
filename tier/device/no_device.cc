#include "tier/device/device.h"

namespace spillway::tier {

absl::StatusOr<std::unique_ptr<Device>> open_device(int /*index*/) {
  return absl::UnavailableError(
      "there is no GPU: Spillway was built without CUDA; build it again, against a CUDA build of "
      "torch or with the CUDA Toolkit");
}

}  // namespace spillway::tier
