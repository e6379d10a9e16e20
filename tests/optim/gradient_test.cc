#include "optim/gradient.h"

#include <limits>

#include "tests/optim/kernel_fixture.h"

namespace spillway::optim::testing {
namespace {

constexpr std::array kHalfDTypes = {DType::kBFloat16, DType::kFloat16};

double squares_of(const Array& array) { return add_squares(0, array.view(), array.size()); }

using GradientKernel = TargetTest;
SPILLWAY_TEST_ON_EVERY_TARGET(GradientKernel);

TEST_P(GradientKernel, SumOfSquaresCountsEveryElementOnce) {
  for (const DType dtype : kFloatDTypes) {
    for (const size_t n : {0, 1, 31, 33, 1023, 1024, 1025, 5000}) {
      Array array(dtype, n, 1);
      size_t expected = 7;
      for (size_t i = 0; i < n; ++i) {
        const size_t value = i % 97 + 1;  // small enough for every sum to be exact
        array.set(i, -static_cast<float>(value));
        expected += value * value;
      }
      EXPECT_EQ(add_squares(7, array.view(), n), static_cast<double>(expected));
    }
  }
}

TEST_P(GradientKernel, SumOfSquaresIsAsAccurateAsAFloat) {
  for (const DType dtype : kFloatDTypes) {
    const Array array = normal(dtype, 100'003);
    double expected = 0;
    for (size_t i = 0; i < array.size(); ++i) expected += std::pow(double{array.get(i)}, 2);
    EXPECT_NEAR(squares_of(array), expected, expected * 0x1p-23);
  }
}

TEST_P(GradientKernel, SumOfSquaresDoesNotDependOnSplitsOrTarget) {
  for (const DType dtype : kFloatDTypes) {
    const Array array = normal(dtype, 20 * kSumBlockElements + 77);
    hwy::SetSupportedTargetsForTest(HWY_STATIC_TARGET);
    const double expected = squares_of(array);
    hwy::SetSupportedTargetsForTest(GetParam());
    for (size_t split = 0; split < array.size(); split += kSumBlockElements) {
      const double front = add_squares(0, array.view(), split);
      ASSERT_EQ(add_squares(front, array.view(split), array.size() - split), expected);
    }
  }
}

TEST_P(GradientKernel, SumOfSquaresOfHugeValuesIsFinite) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    // The first overflows a float only in the sum, the second already in the square.
    for (const float value : {0x1p60f, 0x1p127f}) {
      Array array(dtype, 1500);
      for (size_t i = 0; i < array.size(); ++i) array.set(i, value);
      EXPECT_EQ(squares_of(array), 1500.0 * value * value);
    }
  }
}

TEST_P(GradientKernel, SumOfSquaresShowsOneNonFiniteValueAnywhere) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const DType dtype : kFloatDTypes) {
    Array array = normal(dtype, kSumBlockElements + 40);
    for (size_t i = 0; i < array.size(); i += 3) {
      array.set(i, -kInfinity);
      ASSERT_EQ(squares_of(array), kInfinity);
      array.set(i, std::numeric_limits<float>::quiet_NaN());
      ASSERT_TRUE(std::isnan(squares_of(array)));
      array.set(i, 1);
    }
    EXPECT_TRUE(std::isfinite(squares_of(array)));
    EXPECT_EQ(add_squares(kInfinity, array.view(), array.size()), kInfinity);
  }
}

TEST_P(GradientKernel, CopyingWhileSquaringGivesTheSameSumAndBytesAtEveryAlignment) {
  for (const DType dtype : kFloatDTypes) {
    for (const size_t n : {0, 1, 1023, 1024, 3077}) {
      const Array array = normal(dtype, n);
      const auto* const bytes = static_cast<const std::byte*>(array.data());
      for (size_t offset = 0; offset < 64; offset += size_of(dtype)) {
        std::vector<std::byte> expected(n * size_of(dtype) + 128, std::byte{7});
        std::vector<std::byte> actual = expected;
        std::copy_n(bytes, n * size_of(dtype), &expected[offset]);
        std::array<double, 4> sums{};
        square_blocks(sums.data(), array.view(), n, &actual[offset]);
        ASSERT_EQ(3 + sums[0] + sums[1] + sums[2] + sums[3], add_squares(3, array.view(), n));
        ASSERT_EQ(actual, expected);
      }
    }
  }
}

void expect_converts(DType to, const Array& source) {
  Array actual(to, source.size(), 3);
  Array expected = actual;
  for (size_t i = 0; i < source.size(); ++i) expected.set(i, source.get(i));
  convert(actual.values(), source.view(), source.size());
  EXPECT_TRUE(same_bits(actual, expected, Nans::kAllAlike))
      << to_string(source.dtype()) << " to " << to_string(to);
}

TEST_P(GradientKernel, WidensEvery16BitValue) {
  for (const DType dtype : kHalfDTypes) {
    Array every(dtype, 0x10000);
    for (uint32_t bits = 0; bits <= 0xffff; ++bits) every.set_bits(bits, bits);
    expect_converts(DType::kFloat32, every);
  }
}

TEST_P(GradientKernel, NarrowsAtAndAroundEveryTie) {
  // Every tie of bf16 and of fp16 has twelve zeros at the bottom.
  Array ties(DType::kFloat32, 1 << 20);
  for (const uint32_t nudge : {-1, 0, 1}) {
    for (uint32_t i = 0; i < ties.size(); ++i) ties.set_bits(i, (i << 12) + nudge);
    for (const DType dtype : kHalfDTypes) expect_converts(dtype, ties);
  }
}

TEST_P(GradientKernel, ConvertsAtEveryLengthAndAlignment) {
  for (const DType dtype : kFloatDTypes) {
    for (const size_t n : awkward_lengths()) {
      expect_converts(dtype, awkward(dtype, n));
      expect_converts(dtype, awkward(DType::kFloat32, n));
      expect_converts(DType::kFloat32, awkward(dtype, n));
    }
  }
}

TEST_P(GradientKernel, AccumulatesInFp32AndRoundsOnce) {
  for (const DType from : kFloatDTypes) {
    for (const DType to : {from, DType::kFloat32}) {
      for (const size_t n : awkward_lengths()) {
        const Array source = awkward(from, n);
        Array actual = awkward(to, n);
        Array expected = actual;
        for (size_t i = 0; i < n; ++i) expected.set(i, expected.get(i) + source.get(i));
        accumulate(actual.values(), source.view(), n);
        ASSERT_TRUE(same_bits(actual, expected, Nans::kAllAlike))
            << to_string(to) << " += " << to_string(from);
      }
    }
  }
}

TEST_P(GradientKernel, ScalesInFp32AndRoundsOnce) {
  for (const DType dtype : kFloatDTypes) {
    for (const float factor : {0.0f, 0x1p-16f, 0.37f, 1000.0f}) {
      for (const size_t n : awkward_lengths()) {
        Array actual = awkward(dtype, n);
        Array expected = actual;
        for (size_t i = 0; i < n; ++i) expected.set(i, expected.get(i) * factor);
        scale(actual.values(), factor, n);
        ASSERT_TRUE(same_bits(actual, expected, Nans::kAllAlike))
            << to_string(dtype) << " * " << factor;
      }
    }
  }
}

TEST(GradientDeathTest, UnsupportedDTypesAreNotSilentlySkipped) {
  Array bytes(DType::kByte, 1), bf16(DType::kBFloat16, 1), fp16(DType::kFloat16, 1);
  EXPECT_DEATH(squares_of(bytes), "cannot square byte");
  EXPECT_DEATH(scale(bytes.values(), 2, 1), "cannot scale byte");
  EXPECT_DEATH(convert(bf16.values(), fp16.view(), 1), "cannot convert fp16 values to bf16");
  EXPECT_DEATH(accumulate(bf16.values(), fp16.view(), 1), "cannot add fp16 values to bf16");
}

}  // namespace
}  // namespace spillway::optim::testing
