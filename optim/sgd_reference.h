// The specification of sgd_update, which must give these bits on every CPU.
#pragma once

#include "optim/compact_reference.h"
#include "optim/sgd.h"

namespace spillway::optim::reference {

// Two rounds of multiplying and folding turn an element's index into random bits.
inline constexpr std::array<uint32_t, 2> kIndexMultipliers = {0x9e3779b1, 0x85ebca6b};
constexpr uint32_t random_bits_of_element(uint32_t noise, uint32_t index) {
  const uint32_t bits = index * kIndexMultipliers[0] + noise;
  return (bits ^ (bits >> 15)) * kIndexMultipliers[1];
}

inline void sgd_update(const SgdCoefficients& c, StateFormat format, const UpdateArrays& a) {
  const AdamArrays exact{.weight_dtype = a.weight_dtype, .weight = a.weight, .master = a.master};
  const CompactArrays compact{
      .weight_dtype = a.weight_dtype, .weight = a.weight, .master = a.master};
  auto* const momentum = static_cast<float*>(a.state[0]);
  for (size_t i = 0; i < a.elements; ++i) {
    float w = format == StateFormat::kExact ? load_master(exact, i) : load_master(compact, i);
    float g = load_element(a.gradient_dtype, a.gradient, i);
    g = round_to(a.gradient_dtype, g * c.gradient_scale);
    if (c.weight_decay != 0) g += c.weight_decay * w;
    if (momentum != nullptr) {
      momentum[i] =
          canonical(c.starts_momentum ? g : c.momentum * momentum[i] + c.one_minus_dampening * g);
      g = c.nesterov ? g + c.momentum * momentum[i] : momentum[i];
    }
    w = canonical(w - c.lr * g);
    format == StateFormat::kExact
        ? store_master(exact, i, w)
        : store_master(compact, i, w,
                       random_bits_of_element(c.noise, static_cast<uint32_t>(a.first + i)));
  }
}

}  // namespace spillway::optim::reference
