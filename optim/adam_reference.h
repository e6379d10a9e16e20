// The specification of adam_update, which must give these bits on every CPU.
#pragma once

#include <cmath>
#include <limits>

#include "optim/adam.h"
#include "optim/element.h"
#include "optim/split_master.h"

namespace spillway::optim::reference {

// Which NaN an operation returns depends on the CPU, and on the compiler's order of operands.
inline float canonical(float value) {
  return std::isnan(value) ? std::numeric_limits<float>::quiet_NaN() : value;
}

inline float load_master(const AdamArrays& a, size_t i) {
  if (a.weight_dtype == DType::kFloat32) return static_cast<float*>(a.weight)[i];
  const uint16_t weight = static_cast<uint16_t*>(a.weight)[i];
  if (a.weight_dtype == DType::kBFloat16) {
    return join_master({weight, static_cast<uint16_t*>(a.master)[i]});
  }
  // The two disagree before the first step, and where the user has written the weight.
  const float master = static_cast<float*>(a.master)[i];
  return float_to_fp16(master) == weight ? master : fp16_to_float(weight);
}

inline void store_master(const AdamArrays& a, size_t i, float master) {
  if (a.weight_dtype == DType::kBFloat16) {
    const SplitMaster halves = split_master(master);
    static_cast<uint16_t*>(a.weight)[i] = halves.weight;
    static_cast<uint16_t*>(a.master)[i] = halves.remainder;
    return;
  }
  store_element(a.weight_dtype, a.weight, i, master);
  if (a.weight_dtype == DType::kFloat16) static_cast<float*>(a.master)[i] = master;
}

inline void adam_update(const AdamCoefficients& c, const AdamArrays& a) {
  for (size_t i = 0; i < a.elements; ++i) {
    const float w = load_master(a, i);
    float g = load_element(a.gradient_dtype, a.gradient, i);
    g = round_to(a.gradient_dtype, g * c.gradient_scale);
    if (c.gradient_decay != 0) g += c.gradient_decay * w;

    const float m = a.m[i] = canonical(c.beta1 * a.m[i] + c.one_minus_beta1 * g);
    float v = a.v[i] = canonical(c.beta2 * a.v[i] + c.one_minus_beta2 * g * g);
    if (a.v_max != nullptr) v = a.v_max[i] = a.v_max[i] > v ? a.v_max[i] : v;

    const float denominator = std::sqrt(v) * c.root_correction + c.eps;
    store_master(a, i, canonical(c.weight_factor * w - c.step_size * m / denominator));
  }
}

}  // namespace spillway::optim::reference
