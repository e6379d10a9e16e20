// One element of an array of fp32, bf16 or fp16 values, for code that need not be fast.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/float16.h"
#include "spillway/types.h"

namespace spillway::optim {

inline float load_element(DType dtype, const void* array, size_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(array)[index];
  const uint16_t bits = static_cast<const uint16_t*>(array)[index];
  return dtype == DType::kBFloat16 ? bf16_to_float(bits) : fp16_to_float(bits);
}

inline void store_element(DType dtype, void* array, size_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] =
        dtype == DType::kBFloat16 ? float_to_bf16(value) : float_to_fp16(value);
  }
}

// The nearest value that `dtype` can hold.
inline float round_to(DType dtype, float value) {
  if (dtype == DType::kFloat32) return value;
  return dtype == DType::kBFloat16 ? bf16_to_float(float_to_bf16(value))
                                   : fp16_to_float(float_to_fp16(value));
}

}  // namespace spillway::optim
