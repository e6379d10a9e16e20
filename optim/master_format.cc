#include "optim/master_format.h"

#include "optim/compact_reference.h"

namespace spillway::optim {

std::optional<MasterFormat> MasterFormat::of_saved(DType weight_dtype,
                                                   std::string_view saved_dtype) {
  for (const StateFormat format : {StateFormat::kExact, StateFormat::kCompact}) {
    const MasterFormat candidate{weight_dtype, format};
    if (candidate.bytes() > 0 && saved_dtype == candidate.saved_dtype()) return candidate;
  }
  return std::nullopt;
}

const char* MasterFormat::saved_dtype() const {
  return bytes() == 1 ? "I8" : bytes() == 2 ? "I16" : "F32";
}

float MasterFormat::load(const void* weights, const void* stored, size_t index) const {
  const CompactArrays arrays{.weight_dtype = weight_dtype,
                             .weight = const_cast<void*>(weights),
                             .master = const_cast<void*>(stored)};
  if (bytes() == 1) return reference::load_master(arrays, index);
  return reference::load_master(
      AdamArrays{.weight_dtype = weight_dtype, .weight = arrays.weight, .master = arrays.master},
      index);
}

float MasterFormat::load_last(const void* weights, const void* stored, size_t index) const {
  // A whole master is zero until its first update.
  const float whole = bytes() == sizeof(float) ? static_cast<const float*>(stored)[index] : 0;
  return whole != 0 ? whole : load(weights, stored, index);
}

// A compact remainder is the top byte of the exact one.
void MasterFormat::store(void* weights, void* stored, size_t index, float master) const {
  if (!is_split()) return store_element(DType::kFloat32, stored, index, master);
  const auto [weight, remainder] = split_master(master);
  static_cast<uint16_t*>(weights)[index] = weight;
  if (bytes() == 1) {
    static_cast<uint8_t*>(stored)[index] = static_cast<uint8_t>(remainder >> 8);
  } else {
    static_cast<uint16_t*>(stored)[index] = remainder;
  }
}

void MasterFormat::forget_changed(const void* before, const void* weights, void* stored,
                                  size_t elements) const {
  const auto* const old = static_cast<const uint16_t*>(before);
  const auto* const now = static_cast<const uint16_t*>(weights);
  bytes() == 1 ? optim::forget_changed(old, now, static_cast<uint8_t*>(stored), elements)
               : optim::forget_changed(old, now, static_cast<uint16_t*>(stored), elements);
}

void MasterFormat::convert(const void* from, void* stored, size_t elements) const {
  const auto* const given = static_cast<const uint8_t*>(from);
  for (size_t i = 0; i < elements; ++i) {
    if (bytes() == 1) {
      static_cast<uint8_t*>(stored)[i] = given[2 * i + 1];
    } else {
      static_cast<uint16_t*>(stored)[i] = static_cast<uint16_t>(given[i] << 8);
    }
  }
}

}  // namespace spillway::optim
