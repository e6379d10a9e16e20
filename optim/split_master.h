// An fp32 master weight, kept as the bf16 weight that the model uses and a 16-bit remainder.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace spillway::optim {

// The largest value whose top half does not round up to infinity.
inline constexpr float kLargestSplitMaster = std::bit_cast<float>(uint32_t{0x7f7f7fff});

struct SplitMaster {
  uint16_t weight;     // the nearest bf16, with ties away from zero
  uint16_t remainder;  // signed, in units of the master's last place
};

// Lossless, with two exceptions. Finite values beyond kLargestSplitMaster saturate, so that a
// finite master never shows as an infinite weight. Every NaN becomes the same one, since rounding
// could carry a NaN's payload into the sign.
inline SplitMaster split_master(float master) {
  if (std::isnan(master)) {
    master = std::numeric_limits<float>::quiet_NaN();
  } else if (std::isfinite(master) && std::abs(master) > kLargestSplitMaster) {
    master = std::copysign(kLargestSplitMaster, master);
  }
  const auto bits = std::bit_cast<uint32_t>(master);
  return {static_cast<uint16_t>((bits + 0x8000) >> 16), static_cast<uint16_t>(bits)};
}

inline float join_master(SplitMaster halves) {
  const auto remainder = static_cast<int16_t>(halves.remainder);
  return std::bit_cast<float>((uint32_t{halves.weight} << 16) + static_cast<uint32_t>(remainder));
}

}  // namespace spillway::optim
