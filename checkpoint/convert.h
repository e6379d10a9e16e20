// Converts stored floating-point elements as LibTorch's `to(dtype)` does.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "spillway/types.h"

namespace spillway::checkpoint {

struct Conversion {
  size_t stored_element_bytes = 0;
  // Fills `out`. Neither side need be aligned. Null if the stored bytes are already right.
  void (*run)(const std::byte* stored, std::span<std::byte> out) = nullptr;
};

// From a safetensors dtype. To kByte, everything is a plain copy. Otherwise there is no conversion
// unless the source is F64, F32, F16 or BF16.
std::optional<Conversion> find_conversion(std::string_view from, DType to);
// It is a plain copy if either is kByte.
Conversion find_conversion(DType from, DType to);

}  // namespace spillway::checkpoint
