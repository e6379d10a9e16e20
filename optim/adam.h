// The fused Adam and AdamW update, as a pure function over arrays.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "optim/master_format.h"

namespace spillway::optim {

// What one step needs of its hyperparameters.
struct AdamCoefficients {
  // `step` counts from 1.
  static AdamCoefficients make(const AdamOptions& options, uint64_t step, float gradient_scale);

  bool scales_gradient() const { return gradient_scale != 1; }
  bool decays_gradient() const { return gradient_decay != 0; }

  float gradient_scale = 1;
  float gradient_decay = 0;  // Adam's weight decay: this much of the weight joins the gradient
  float weight_factor = 1;   // AdamW's: 1 - lr * weight_decay
  float beta1 = 0;
  float one_minus_beta1 = 1;
  float beta2 = 0;
  float one_minus_beta2 = 1;
  float step_size = 0;        // lr / (1 - beta1^step)
  float root_correction = 1;  // 1 / sqrt(1 - beta2^step)
  float eps = 0;
};

constexpr bool can_update(DType weight, DType gradient) {
  return weight != DType::kByte && (gradient == weight || gradient == DType::kFloat32);
}

// The arrays of `elements` values that an update reads and writes. They need only the alignment
// of their element type. All-zero state is that of a parameter before its first step.
struct AdamArrays {
  size_t elements = 0;
  DType weight_dtype = DType::kFloat32;
  DType gradient_dtype = DType::kFloat32;  // the weight's, or kFloat32
  void* weight = nullptr;
  void* master = nullptr;  // null for fp32
  const void* gradient = nullptr;
  float* m = nullptr;
  float* v = nullptr;
  float* v_max = nullptr;  // null without amsgrad
};

// Each element's result depends on that element alone, and is the same on every CPU: bit for bit
// that of optim/adam_reference.h, given the default rounding mode and no flushing of subnormals.
// Dtypes other than those above end the process, so the caller must have refused them.
void adam_update(const AdamCoefficients& coefficients, const AdamArrays& arrays);

// Clears the bottom half of each bf16 master whose weight differs from what it was `before`.
// An fp16 weight needs no such call, as the update itself sees that the master is out of date.
void forget_changed(const uint16_t* before, const uint16_t* weight, uint16_t* master,
                    size_t elements);

// The instruction set that the kernels run on.
std::string simd_target();

}  // namespace spillway::optim
