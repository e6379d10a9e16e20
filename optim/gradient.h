// Arithmetic on gradients. Values are computed in fp32 and stored rounded to nearest even.
//
// Results are the same on every CPU, except for the sign and payload of a NaN. Dtypes that a
// function does not take end the process, so the caller must have refused them.
#pragma once

#include <cstddef>

#include "spillway/types.h"

namespace spillway::optim {

// A sum of squares is the same on every CPU, and however the array is split into calls, provided
// that each split falls on a multiple of this many elements.
inline constexpr size_t kSumBlockElements = 1024;

struct Values {
  DType dtype;
  void* data;
};
struct ConstValues {
  DType dtype;
  const void* data;
};

// Returns `sum` plus the squares of the values. Finite exactly if `sum` and every value are.
double add_squares(double sum, ConstValues values, size_t elements);

// Writes the sum of each block's squares, which `add_squares` would add in that order. It also
// gives the values to a `copy` that they do not overlap, past the caches where it can.
void square_blocks(double* sums, ConstValues values, size_t elements, void* copy = nullptr);

// target = source. The dtypes are equal, or one is kFloat32.
void convert(Values target, ConstValues source, size_t elements);

// target += source. The target's dtype is the source's, or kFloat32.
void accumulate(Values target, ConstValues source, size_t elements);

// values *= factor, exactly as adam_update applies its gradient scale.
void scale(Values values, float factor, size_t elements);

}  // namespace spillway::optim
