// GoogleTest checks for absl::Status and absl::StatusOr.
#pragma once

#include <absl/status/statusor.h>
#include <gmock/gmock.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "core/status.h"

namespace spillway::testing {

// Fails the test, by an exception, unless the result is OK.
inline void must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}
template <typename T>
T must(absl::StatusOr<T> result) {
  must(result.status());
  return *std::move(result);
}

// EXPECT_THAT(error_of(call()), HasSubstr("...")). A success gives "OK".
template <typename Result>
std::string error_of(const Result& result) {
  return status_of(result).ToString();
}

}  // namespace spillway::testing
