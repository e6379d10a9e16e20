// Adam and AdamW on compact state, as a pure function over arrays.
#pragma once

#include <cstddef>
#include <cstdint>

#include "optim/adam.h"

namespace spillway::optim {

// That many elements share their scales.
inline constexpr size_t kGroupElements = 32;

// They are fp32, since fp16 would underflow on ordinary gradients.
struct Scales {
  float m = 0;
  float root = 0;  // of v
};

// As AdamArrays. All-zero state is that of a parameter before its first step.
struct CompactArrays {
  size_t elements = 0;
  DType weight_dtype = DType::kFloat32;
  DType gradient_dtype = DType::kFloat32;
  void* weight = nullptr;
  void* master = nullptr;  // of master_bytes(weight_dtype, kCompact)
  const void* gradient = nullptr;
  uint16_t* codes = nullptr;  // m's signed byte, above that of the root of v
  Scales* scales = nullptr;   // one for each group, of which only the last may be short
  float* v_max = nullptr;
  // Decides how values are rounded. It comes from `noise_of`.
  uint64_t noise = 0;
};

// The `noise` of arrays that start at that group of a parameter, in that step.
uint64_t noise_of(uint64_t parameter, uint64_t step, uint64_t first_group);

// Each group's result depends on that group and its noise alone, and is bit for bit that of
// optim/compact_reference.h, on the terms of the exact update.
void compact_update(const AdamCoefficients& coefficients, const CompactArrays& arrays);

// Convert the moments of whole groups, or of the last, between the formats. `pack_moments` rounds
// as an update does.
void unpack_moments(const CompactArrays& from, float* m, float* v);
void pack_moments(const float* m, const float* v, const CompactArrays& to);

// As for exact state.
void forget_changed(const uint16_t* before, const uint16_t* weight, uint8_t* master,
                    size_t elements);

}  // namespace spillway::optim
