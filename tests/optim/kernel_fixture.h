// What the kernels' tests share: a run on each instruction set, and arrays of awkward values.
#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "optim/adam.h"
#include "optim/element.h"
#include "optim/gradient.h"

namespace spillway::optim::testing {

inline constexpr std::array kFloatDTypes = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};

inline constexpr std::array<std::pair<DType, DType>, 5> kWeightAndGradientDTypes = {{
    {DType::kFloat32, DType::kFloat32},
    {DType::kBFloat16, DType::kBFloat16},
    {DType::kBFloat16, DType::kFloat32},
    {DType::kFloat16, DType::kFloat16},
    {DType::kFloat16, DType::kFloat32},
}};

inline std::vector<AdamOptions> every_variant() {
  std::vector<AdamOptions> variants;
  for (const bool amsgrad : {false, true}) {
    for (const bool decoupled : {false, true}) {
      variants.push_back({.lr = 0.01,
                          .beta2 = 0.95,
                          .eps = 1e-3,
                          .weight_decay = 0.1,
                          .decoupled_weight_decay = decoupled,
                          .amsgrad = amsgrad});
    }
  }
  // Without eps, a zero moment divides zero by zero.
  variants.push_back({.eps = 0, .weight_decay = 0, .decoupled_weight_decay = false});
  return variants;
}

inline std::string describe(DType weight, DType gradient, const AdamOptions& options) {
  return to_string(weight) + " weights, " + to_string(gradient) + " gradients, " +
         (options.decoupled_weight_decay ? "AdamW" : "Adam") + (options.amsgrad ? ", amsgrad" : "");
}

// An array of any dtype, which starts `offset` elements into its allocation and ends with it, so
// that AddressSanitizer sees an overrun.
class Array {
 public:
  Array(DType dtype, size_t elements, size_t offset = 0)
      : dtype_(dtype), elements_(elements), bytes_((offset + elements) * size_of(dtype)) {}

  DType dtype() const { return dtype_; }
  size_t size() const { return elements_; }
  void* data() { return bytes_.data() + start(); }
  const void* data() const { return bytes_.data() + start(); }
  float* floats() { return static_cast<float*>(data()); }
  Values values() { return {dtype_, data()}; }
  ConstValues view(size_t first = 0) const {
    return {dtype_, bytes_.data() + start() + first * size_of(dtype_)};
  }

  float get(size_t i) const { return load_element(dtype_, data(), i); }
  void set(size_t i, float value) { store_element(dtype_, data(), i, value); }
  uint32_t bits(size_t i) const {
    uint32_t bits = 0;
    std::memcpy(&bits, view(i).data, size_of(dtype_));
    return bits;
  }
  void set_bits(size_t i, uint32_t bits) {
    std::memcpy(bytes_.data() + start() + i * size_of(dtype_), &bits, size_of(dtype_));
  }

 private:
  size_t start() const { return bytes_.size() - elements_ * size_of(dtype_); }

  DType dtype_;
  size_t elements_;
  std::vector<std::byte> bytes_;
};

enum class Nans { kMustMatch, kAllAlike };

inline ::testing::AssertionResult same_bits(const Array& actual, const Array& expected,
                                            Nans nans = Nans::kMustMatch) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual.bits(i) == expected.bits(i)) continue;
    if (nans == Nans::kAllAlike && std::isnan(actual.get(i)) && std::isnan(expected.get(i)))
      continue;
    return ::testing::AssertionFailure()
           << (::testing::Message()
               << "element " << i << " of " << expected.size() << " is 0x" << std::hex
               << actual.bits(i) << ", not 0x" << expected.bits(i));
  }
  return ::testing::AssertionSuccess();
}

// The seed is fixed, unless --gtest_random_seed gives another.
class SeededTest : public ::testing::Test {
 protected:
  Array normal(DType dtype, size_t elements, float deviation = 1) {
    Array array(dtype, elements, random_() % 16);
    std::normal_distribution<float> distribution(0, deviation);
    for (size_t i = 0; i < elements; ++i) array.set(i, distribution(random_));
    return array;
  }

  // Ordinary values, mixed with the edges of every format and with arbitrary bits.
  Array awkward(DType dtype, size_t elements) {
    static constexpr std::array<uint32_t, 20> kEdges = {
        0x00000000, 0x00000001, 0x00008000, 0x007fffff, 0x00800000,  // around fp32's subnormals
        0x33000000, 0x33000001, 0x387fe000, 0x477fefff, 0x477ff000,  // the ends of fp16's range
        0x3f808000, 0x3f818000, 0x3f801000, 0x7f7f7fff, 0x7f7f8000,  // ties, and bf16's largest
        0x7f7fffff, 0x7f800000, 0x7f800001, 0x7fc00000, 0x7fffffff};
    Array array = normal(dtype, elements);
    for (size_t i = 0; i < elements; ++i) {
      const uint32_t kind = random_() % 8;
      const uint32_t sign = random_() & 0x80000000;
      if (kind == 0) array.set(i, std::bit_cast<float>(sign | kEdges[random_() % kEdges.size()]));
      if (kind == 1) array.set_bits(i, random_());
    }
    return array;
  }

 private:
  const int seed_ = GTEST_FLAG_GET(random_seed);
  const ::testing::ScopedTrace trace_{__FILE__, __LINE__, "seed " + std::to_string(seed_)};
  std::mt19937 random_{static_cast<uint32_t>(seed_)};
};

class TargetTest : public SeededTest, public ::testing::WithParamInterface<int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_EQ(simd_target(), hwy::TargetName(GetParam()));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

#define SPILLWAY_TEST_ON_EVERY_TARGET(suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(On, suite, ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
                           [](const auto& target) { return hwy::TargetName(target.param); })

// Every tail that a vector of up to 32 lanes can leave, lengths around those at which Adam's
// pipeline fills, and one with many whole vectors.
inline std::vector<size_t> awkward_lengths() {
  std::vector<size_t> lengths = {35, 36,  37,  63,  64,  65,  71,  72,
                                 73, 127, 128, 129, 143, 144, 145, 4099};
  for (size_t length = 0; length <= 33; ++length) lengths.push_back(length);
  return lengths;
}

}  // namespace spillway::optim::testing
