// Conversions between fp32 and the bits of the two 16-bit floating-point formats.
//
// Narrowing rounds to nearest even, keeps subnormals, and overflows to infinity. A NaN stays a NaN
// of the same sign.
#pragma once

#include <bit>
#include <cstdint>

namespace spillway {

constexpr float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  // Without the quiet bit, a NaN whose payload is all in the bottom half would become an infinity.
  if ((bits & 0x7fffffff) > 0x7f800000) return static_cast<uint16_t>((bits >> 16) | 0x0040);
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

constexpr float fp16_to_float(uint16_t bits) {
  const uint32_t sign = (uint32_t{bits} & 0x8000) << 16;
  const uint32_t magnitude = bits & 0x7fff;
  uint32_t wide = magnitude << 13;
  if (magnitude >= 0x7c00) {
    wide |= 0x7f800000;
  } else if (magnitude >= 0x0400) {
    wide += uint32_t{127 - 15} << 23;
  } else {
    wide = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  }
  return std::bit_cast<float>(sign | wide);
}

constexpr uint16_t float_to_fp16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  uint32_t narrow = 0;
  if (magnitude > 0x7f800000) {
    narrow = 0x7e00 | ((magnitude >> 13) & 0x03ff);
  } else if (magnitude >= std::bit_cast<uint32_t>(0x1p16f)) {
    narrow = 0x7c00;
  } else if (magnitude >= std::bit_cast<uint32_t>(0x1p-14f)) {
    narrow = (magnitude - (uint32_t{127 - 15} << 23) + 0x0fff + ((magnitude >> 13) & 1)) >> 13;
  } else {
    // Floats just above 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition rounds.
    narrow = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) -
             std::bit_cast<uint32_t>(0.5f);
  }
  return static_cast<uint16_t>(((bits >> 16) & 0x8000) | narrow);
}

}  // namespace spillway
