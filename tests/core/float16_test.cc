#include "core/float16.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

namespace spillway {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr uint16_t kSign = 0x8000;

struct Format {
  const char* name;
  int fraction_bits;
  int bias;
  float (*widen)(uint16_t);
  uint16_t (*narrow)(float);

  uint16_t infinity() const { return static_cast<uint16_t>((2 * bias + 1) << fraction_bits); }

  // By IEEE 754's definition. For infinity() it is the power of two that rounding takes it for.
  double value(int bits) const {
    const int exponent = bits >> fraction_bits;
    const double fraction = std::ldexp(bits % (1 << fraction_bits), -fraction_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }
};

using Float16 = ::testing::TestWithParam<Format>;
INSTANTIATE_TEST_SUITE_P(Of, Float16,
                         ::testing::Values(Format{"bf16", 7, 127, bf16_to_float, float_to_bf16},
                                           Format{"fp16", 10, 15, fp16_to_float, float_to_fp16}),
                         [](const auto& format) { return format.param.name; });

TEST_P(Float16, EveryFiniteValueWidensExactlyAndComesBack) {
  const Format& f = GetParam();
  for (uint16_t bits = 0; bits < f.infinity(); ++bits) {
    ASSERT_EQ(f.widen(bits), f.value(bits));
    ASSERT_EQ(f.widen(kSign | bits), -f.value(bits));
    ASSERT_EQ(f.narrow(f.widen(bits)), bits);
    ASSERT_EQ(f.narrow(f.widen(kSign | bits)), kSign | bits);
  }
}

TEST_P(Float16, EveryTieGoesToEvenAndItsNeighboursToTheNearest) {
  const Format& f = GetParam();
  for (int below = 0; below < f.infinity(); ++below) {
    const auto tie = static_cast<float>((f.value(below) + f.value(below + 1)) / 2);
    const int even = below + below % 2;
    ASSERT_EQ(f.narrow(std::nextafter(tie, 0.0f)), below);
    ASSERT_EQ(f.narrow(tie), even);
    ASSERT_EQ(f.narrow(-tie), kSign | even);
    ASSERT_EQ(f.narrow(std::nextafter(tie, kInfinity)), below + 1);
  }
}

TEST_P(Float16, ValuesOutOfRangeBecomeInfinityOrZero) {
  const Format& f = GetParam();
  EXPECT_EQ(f.widen(f.infinity()), kInfinity);
  EXPECT_EQ(f.widen(kSign | f.infinity()), -kInfinity);
  EXPECT_EQ(f.narrow(kInfinity), f.infinity());
  EXPECT_EQ(f.narrow(-std::numeric_limits<float>::max()), kSign | f.infinity());
  EXPECT_EQ(f.narrow(-std::numeric_limits<float>::denorm_min()), kSign);
}

TEST_P(Float16, EveryNanStaysANan) {
  const Format& f = GetParam();
  for (uint16_t bits = f.infinity() + 1; bits < kSign; ++bits) {
    ASSERT_TRUE(std::isnan(f.widen(bits)) && std::isnan(f.widen(kSign | bits))) << bits;
  }
  for (uint32_t bits = 0xff800001; bits != 0; ++bits) {
    if (f.narrow(std::bit_cast<float>(bits)) <= (kSign | f.infinity())) FAIL() << bits;
  }
}

}  // namespace
}  // namespace spillway
