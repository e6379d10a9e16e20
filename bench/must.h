// A benchmark has no use for an error but to stop with it.
#pragma once

#include <absl/status/statusor.h>

#include <stdexcept>

namespace spillway::bench {

inline void must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

template <typename T>
T must(absl::StatusOr<T> result) {
  must(result.status());
  return *std::move(result);
}

}  // namespace spillway::bench
