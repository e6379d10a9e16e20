#include "checkpoint/convert.h"

#include <bit>
#include <cstring>
#include <type_traits>

#include "core/float16.h"

namespace spillway::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

// Everything goes through fp32. For fp64 to a 16-bit type that rounds twice, as LibTorch does.
struct F64 {
  using Stored = double;
  static float decode(double value) { return static_cast<float>(value); }
};
struct F32 {
  using Stored = float;
  static float decode(float value) { return value; }
  static float encode(float value) { return value; }
};
struct F16 {
  using Stored = uint16_t;
  static float decode(uint16_t bits) { return fp16_to_float(bits); }
  static uint16_t encode(float value) { return float_to_fp16(value); }
};
struct Bf16 {
  using Stored = uint16_t;
  static float decode(uint16_t bits) { return bf16_to_float(bits); }
  static uint16_t encode(float value) { return float_to_bf16(value); }
};

template <typename From, typename To>
void convert(const std::byte* stored, std::span<std::byte> out) {
  for (size_t i = 0; i < out.size() / sizeof(typename To::Stored); ++i) {
    typename From::Stored source;
    std::memcpy(&source, stored + i * sizeof(source), sizeof(source));
    const typename To::Stored target = To::encode(From::decode(source));
    std::memcpy(out.data() + i * sizeof(target), &target, sizeof(target));
  }
}

template <typename From, typename To>
Conversion conversion() {
  return {sizeof(typename From::Stored), std::is_same_v<From, To> ? nullptr : convert<From, To>};
}

template <typename From>
Conversion conversion_to(DType to) {
  if (to == DType::kFloat32) return conversion<From, F32>();
  return to == DType::kFloat16 ? conversion<From, F16>() : conversion<From, Bf16>();
}

}  // namespace

std::optional<Conversion> find_conversion(std::string_view from, DType to) {
  if (to == DType::kByte) return Conversion{.stored_element_bytes = 1};
  if (from == "F64") return conversion_to<F64>(to);
  if (from == "F32") return conversion_to<F32>(to);
  if (from == "F16") return conversion_to<F16>(to);
  if (from == "BF16") return conversion_to<Bf16>(to);
  return std::nullopt;
}

Conversion find_conversion(DType from, DType to) {
  if (from == DType::kByte || to == DType::kByte) return {.stored_element_bytes = size_of(from)};
  if (from == DType::kFloat32) return conversion_to<F32>(to);
  return from == DType::kFloat16 ? conversion_to<F16>(to) : conversion_to<Bf16>(to);
}

}  // namespace spillway::checkpoint
