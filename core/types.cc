#include "spillway/types.h"

#include <absl/strings/str_format.h>

#include <array>

namespace spillway {

std::string to_string(Bytes bytes) {
  static constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes.count());
  size_t unit = 0;
  while (value >= 1024) {
    value /= 1024;
    ++unit;
  }
  return absl::StrFormat("%.4g %s", value, kUnits[unit]);
}

std::string to_string(DType dtype) {
  static constexpr std::array kNames = {"fp32", "bf16", "fp16", "byte"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string to_string(Role role) {
  static constexpr std::array kNames = {"parameter", "gradient", "optimizer state", "activation"};
  return kNames.at(static_cast<size_t>(role));
}

}  // namespace spillway
