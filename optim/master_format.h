// How the fp32 master of a weight is stored. Nothing outside optim/ knows the encoding.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "spillway/types.h"

namespace spillway::optim {

// Bytes for each element that a weight of `dtype` needs beside it to make its master. fp32 needs
// none, bf16 the bits below its own, and fp16 a whole master.
constexpr size_t master_bytes(DType dtype, StateFormat format = StateFormat::kExact) {
  if (dtype == DType::kBFloat16) return format == StateFormat::kCompact ? 1 : 2;
  return dtype == DType::kFloat16 ? 4 : 0;
}

// In these functions `stored` is the array that lies beside the weights.
struct MasterFormat {
  // The format in which such weights have an array of that dtype beside them, if there is one.
  static std::optional<MasterFormat> of_saved(DType weight_dtype, std::string_view saved_dtype);

  size_t bytes() const { return master_bytes(weight_dtype, format); }
  // Of the stored array, as safetensors spells it.
  const char* saved_dtype() const;
  // Whether a master is its weight and a remainder, and so is lost when the weight is replaced.
  bool is_split() const { return weight_dtype == DType::kBFloat16; }

  // The master that an update would start from.
  float load(const void* weights, const void* stored, size_t index) const;
  // The master that was last stored. A split one needs the weight that it had then.
  float load_last(const void* weights, const void* stored, size_t index) const;
  // Stores a master, and the weight that goes with it if it is split.
  void store(void* weights, void* stored, size_t index, float master) const;
  // Clears the remainder of each split master whose weight differs from what it was `before`.
  void forget_changed(const void* before, const void* weights, void* stored, size_t elements) const;
  // Fills an array from one of the other state format, for split masters.
  void convert(const void* from, void* stored, size_t elements) const;

  DType weight_dtype = DType::kFloat32;
  StateFormat format = StateFormat::kExact;
};

}  // namespace spillway::optim
