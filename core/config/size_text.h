// Sizes and counts as people type them.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>

#include "spillway/types.h"

namespace spillway {

struct Quantity {
  double number = 0;
  std::string unit;  // in lower case
};

// A number that is not negative, and whatever letters or '%' follow it.
std::optional<Quantity> parse_quantity(const std::string& text);

// Exact, so that `parse_bytes` gives it back: "768MiB".
std::string exact_text(Bytes bytes);

}  // namespace spillway
