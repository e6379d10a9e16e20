// What an Offload shares with its tensors, and how the engine's words become LibTorch's.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>

#include "spillway/engine.h"

namespace spillway::libtorch {

struct Runtime {
  Engine engine;
  const bool has_device_budget;
  const uint64_t chunk_bytes = engine.stats().chunk_bytes;
  std::atomic<c10::DeviceIndex> device_index = -1;  // once the engine has a device
};

inline absl::Status status_of(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& status_of(const absl::StatusOr<T>& result) {
  return result.status();
}

// A budget that is too small throws c10::OutOfMemoryError, and anything else c10::Error.
inline void check(const absl::Status& status) {
  TORCH_CHECK_WITH(OutOfMemoryError, !absl::IsResourceExhausted(status),
                   "spillway: ", std::string(status.message()));
  TORCH_CHECK(status.ok(), "spillway: ", std::string(status.message()));
}

template <typename T>
T check(absl::StatusOr<T> result) {
  check(result.status());
  return *std::move(result);
}

// kByte for whatever cannot be trained.
inline DType dtype_of(c10::ScalarType type) {
  switch (type) {
    case c10::kFloat:
      return DType::kFloat32;
    case c10::kBFloat16:
      return DType::kBFloat16;
    case c10::kHalf:
      return DType::kFloat16;
    default:
      return DType::kByte;
  }
}

}  // namespace spillway::libtorch
