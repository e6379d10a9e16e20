// The specification of compact state and of its update, which must give these bits on every CPU.
//
// A moment is its group's scale times `expand` of its code. Everything stored is rounded up or down
// at random, with the odds that make it right on average. Rounding to nearest would freeze v, which
// moves by a fraction of a code in a step, and would drop small updates and weight decay.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "optim/adam_reference.h"
#include "optim/compact.h"

namespace spillway::optim::reference {

// The curve is the code itself up to 2, and then close to half its square: it doubles the bits of a
// float. So it is exact in both directions, and straight between any two codes, which keeps the
// rounding unbiased.
inline constexpr uint32_t kBitsOfTwo = 0x40000000;
constexpr float expand(float code) {
  return std::max(code, std::bit_cast<float>((std::bit_cast<uint32_t>(code) << 1) - kBitsOfTwo));
}
constexpr float compress(float magnitude) {
  const uint32_t bits = std::bit_cast<uint32_t>(magnitude);
  return std::min(magnitude, std::bit_cast<float>((bits >> 1) + kBitsOfTwo / 2));
}

inline constexpr float kLargestM = expand(127);
inline constexpr float kLargestRoot = expand(255);
// The same share of the largest as m's smallest code is. So where a tiny m is rounded up, its step
// is no larger than that of the group's largest, and a v never becomes zero.
inline constexpr float kSmallestRoot = kLargestRoot / kLargestM;
// A group whose m has decayed to this is zeroed, before it slows to subnormal arithmetic. The root
// of any non-zero v is larger.
inline constexpr float kNegligible = 0x1p-80F;
// Adding it leaves a code in the low bits of the sum, above this many bits of fraction.
inline constexpr float kFixedPoint = 0x1.8p11F;
inline constexpr int kFractionBits = 12;
// The largest value with 24 bits whose top half does not round up to infinity.
inline constexpr float kLargestShortMaster = std::bit_cast<float>(uint32_t{0x7f7f7f00});

// A group's noise is that of the one before plus this. SplitMix64 turns it into random bits.
inline constexpr uint64_t kNoiseStride = 0x9e3779b97f4a7c15;
constexpr uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}
// An element's random bits are its group's with these flipped: 8 for the master at the top, then
// 12 for m and 12 for the root. They are uniform, and independent from step to step.
inline constexpr std::array<uint32_t, kGroupElements> kFlips = [] {
  std::array<uint32_t, kGroupElements> flips{};
  for (size_t i = 0; i < flips.size(); ++i) flips[i] = static_cast<uint32_t>(mix(i + 1));
  return flips;
}();
constexpr uint32_t random_bits(uint64_t noise, size_t group) {
  return static_cast<uint32_t>(mix(noise + group * kNoiseStride));
}

inline uint32_t round_code(float code, uint32_t random) {
  const uint32_t fraction = random & ((1 << kFractionBits) - 1);
  return (std::bit_cast<uint32_t>(code + kFixedPoint) + fraction) >> kFractionBits & 0xff;
}

inline float load_m(const CompactArrays& a, size_t i) {
  const auto code = static_cast<float>(static_cast<int8_t>(a.codes[i] >> 8));
  return std::copysign(expand(std::abs(code)), code) * a.scales[i / kGroupElements].m;
}
inline float load_root(const CompactArrays& a, size_t i) {
  return expand(static_cast<float>(a.codes[i] & 0xff)) * a.scales[i / kGroupElements].root;
}

inline float load_master(const CompactArrays& a, size_t i) {
  if (a.weight_dtype != DType::kBFloat16) {
    return load_master(
        AdamArrays{.weight_dtype = a.weight_dtype, .weight = a.weight, .master = a.master}, i);
  }
  return join_master({static_cast<uint16_t*>(a.weight)[i],
                      static_cast<uint16_t>(static_cast<uint8_t*>(a.master)[i] << 8)});
}

inline void store_master(const CompactArrays& a, size_t i, float master, uint32_t random) {
  if (a.weight_dtype != DType::kBFloat16) {
    return store_master(
        AdamArrays{.weight_dtype = a.weight_dtype, .weight = a.weight, .master = a.master}, i,
        master);
  }
  if (std::isfinite(master)) {
    master = std::clamp(master, -kLargestShortMaster, kLargestShortMaster);
  }
  const uint32_t bits = std::bit_cast<uint32_t>(master) + (random >> 24);
  static_cast<uint16_t*>(a.weight)[i] = static_cast<uint16_t>((bits + 0x8000) >> 16);
  static_cast<uint8_t*>(a.master)[i] = static_cast<uint8_t>(bits >> 8);
}

// The scale of a group's largest magnitude, and what turns a moment into an expanded code.
struct Scaling {
  Scaling(float largest, float largest_code)
      : scale(largest > kNegligible ? largest / largest_code : 0),
        inverse(largest > kNegligible ? largest_code / largest : 0) {}
  float scale;
  float inverse;
};

using Group = std::array<float, kGroupElements>;

inline void store_moments(const CompactArrays& a, size_t group, Group ms, const Group& vs) {
  const size_t first = group * kGroupElements;
  const size_t count = std::min(kGroupElements, a.elements - first);
  const uint32_t random = random_bits(a.noise, group);
  Group roots{};
  float largest_m = 0, largest_root = 0;
  for (size_t lane = 0; lane < count; ++lane) {
    // Moments that are not finite are forgotten, as they would spoil the scales of the others.
    if (!std::isfinite(ms[lane]) || !std::isfinite(vs[lane])) {
      ms[lane] = 0;
      continue;
    }
    largest_m = std::max(largest_m, std::abs(ms[lane]));
    largest_root = std::max(largest_root, roots[lane] = std::sqrt(vs[lane]));
  }

  const Scaling of_m(largest_m, kLargestM), of_root(largest_root, kLargestRoot);
  a.scales[group] = {of_m.scale, of_root.scale};
  for (size_t lane = 0; lane < count; ++lane) {
    const uint32_t own = random ^ kFlips[lane];
    const float m = std::copysign(compress(std::abs(ms[lane]) * of_m.inverse), ms[lane]);
    const float root = compress(std::max(roots[lane] * of_root.inverse, kSmallestRoot));
    a.codes[first + lane] =
        static_cast<uint16_t>(round_code(m, own >> kFractionBits) << 8 | round_code(root, own));
  }
}

inline void update_group(const AdamCoefficients& c, const CompactArrays& a, size_t group) {
  const size_t first = group * kGroupElements;
  const size_t count = std::min(kGroupElements, a.elements - first);
  const uint32_t random = random_bits(a.noise, group);
  Group ms{}, vs{};
  for (size_t lane = 0, i = first; lane < count; ++lane, ++i) {
    const float w = load_master(a, i);
    float g = load_element(a.gradient_dtype, a.gradient, i);
    g = round_to(a.gradient_dtype, g * c.gradient_scale);
    if (c.gradient_decay != 0) g += c.gradient_decay * w;

    const float old_root = load_root(a, i);
    const float m = c.beta1 * load_m(a, i) + c.one_minus_beta1 * g;
    const float v = canonical(c.beta2 * old_root * old_root + c.one_minus_beta2 * g * g);
    float used_v = v;
    if (a.v_max != nullptr) used_v = a.v_max[i] = a.v_max[i] > v ? a.v_max[i] : v;
    const float denominator = std::sqrt(used_v) * c.root_correction + c.eps;
    store_master(a, i, canonical(c.weight_factor * w - c.step_size * m / denominator),
                 random ^ kFlips[lane]);
    ms[lane] = m;
    vs[lane] = v;
  }
  store_moments(a, group, ms, vs);
}

inline void compact_update(const AdamCoefficients& c, const CompactArrays& a) {
  for (size_t group = 0; group * kGroupElements < a.elements; ++group) update_group(c, a, group);
}

}  // namespace spillway::optim::reference
