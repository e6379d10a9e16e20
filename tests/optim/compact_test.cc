#include <algorithm>

#include "optim/compact_reference.h"
#include "tests/optim/kernel_fixture.h"

namespace spillway::optim::testing {
namespace {

constexpr DType kFp32 = DType::kFloat32;
constexpr DType kBf16 = DType::kBFloat16;

Array filled(DType dtype, size_t elements, float value) {
  Array array(dtype, elements);
  for (size_t i = 0; i < elements; ++i) array.set(i, value);
  return array;
}

struct Compact {
  explicit Compact(Array initial)
      : weight(std::move(initial)),
        master(weight.size() * master_bytes(weight.dtype(), StateFormat::kCompact)),
        codes(weight.size()),
        scales((weight.size() + kGroupElements - 1) / kGroupElements),
        v_max(kFp32, weight.size()) {}

  CompactArrays arrays(const Array& gradient, bool amsgrad = false) {
    return {weight.size(),        weight.dtype(), gradient.dtype(),
            weight.data(),        master.data(),  gradient.data(),
            codes.data(),         scales.data(),  amsgrad ? v_max.floats() : nullptr,
            noise_of(7, steps, 0)};
  }
  void step(const AdamOptions& options, const Array& gradient) {
    const auto coefficients = AdamCoefficients::make(options, ++steps, 1);
    compact_update(coefficients, arrays(gradient));
  }
  float value(size_t i) { return reference::load_master(arrays(weight), i); }
  float m(size_t i) { return reference::load_m(arrays(weight), i); }
  float root(size_t i) { return reference::load_root(arrays(weight), i); }

  Array weight;
  std::vector<uint8_t> master;
  std::vector<uint16_t> codes;
  std::vector<Scales> scales;
  Array v_max;
  uint64_t steps = 0;
};

struct Exact {
  explicit Exact(Array initial) : weight(std::move(initial)), m(weight.size()), v(weight.size()) {}

  void step(const AdamOptions& options, const Array& gradient) {
    adam_update(
        AdamCoefficients::make(options, ++steps, 1),
        {weight.size(), kFp32, kFp32, weight.data(), nullptr, gradient.data(), m.data(), v.data()});
  }

  Array weight;
  std::vector<float> m, v;
  uint64_t steps = 0;
};

// How far the compact weights are from the exact ones, as a share of how far those have moved.
// Both started at zero.
double error_of(Compact& compact, const Exact& exact, size_t first = 0, size_t stride = 1) {
  double error = 0, moved = 0;
  for (size_t i = first; i < exact.weight.size(); i += stride) {
    error += std::pow(compact.value(i) - exact.weight.get(i), 2);
    moved += std::pow(exact.weight.get(i), 2);
  }
  return std::sqrt(error / moved);
}

void expect_same(const Compact& actual, const Compact& expected) {
  EXPECT_TRUE(same_bits(actual.weight, expected.weight));
  EXPECT_TRUE(same_bits(actual.v_max, expected.v_max));
  EXPECT_TRUE(actual.master == expected.master);
  EXPECT_TRUE(actual.codes == expected.codes);
  EXPECT_TRUE(std::ranges::equal(actual.scales, expected.scales, [](Scales a, Scales b) {
    return a.m == b.m && a.root == b.root;
  }));
}

class CompactKernel : public TargetTest {
 protected:
  template <typename MakeWeights, typename MakeGradient>
  void expect_the_references_bits(size_t length, MakeWeights weights, MakeGradient gradients) {
    for (const auto& [weight_dtype, gradient_dtype] : kWeightAndGradientDTypes) {
      for (const AdamOptions& options : every_variant()) {
        SCOPED_TRACE(describe(weight_dtype, gradient_dtype, options));
        Compact actual(weights(weight_dtype, length));
        Compact expected = actual;
        for (uint64_t step = 1; step <= 3; ++step) {
          const Array gradient = gradients(gradient_dtype, length);
          const auto coefficients = AdamCoefficients::make(options, step, step == 2 ? 0.37F : 1);
          actual.steps = expected.steps = step;
          compact_update(coefficients, actual.arrays(gradient, options.amsgrad));
          reference::compact_update(coefficients, expected.arrays(gradient, options.amsgrad));
          expect_same(actual, expected);
        }
      }
    }
  }
};
SPILLWAY_TEST_ON_EVERY_TARGET(CompactKernel);

TEST_P(CompactKernel, RefusesGradientsOfAnotherDType) {
  Compact parameter(normal(DType::kBFloat16, 64));
  const Array gradient = normal(DType::kFloat16, 64);
  EXPECT_DEATH(compact_update({}, parameter.arrays(gradient, false)),
               "bf16 weights from fp16 gradients");
}

TEST_P(CompactKernel, GivesTheBitsOfTheReferenceAtEveryLength) {
  const auto ordinary = [&](DType dtype, size_t length) { return normal(dtype, length); };
  for (const size_t length : {0, 1, 31, 32, 33, 511, 512, 544, 1100}) {
    expect_the_references_bits(length, ordinary, ordinary);
  }
}

TEST_P(CompactKernel, AndOnAwkwardValues) {
  const auto any = [&](DType dtype, size_t length) { return awkward(dtype, length); };
  // Moments that stay finite keep their block in the vector code.
  const auto tame = [&](DType dtype, size_t length) {
    Array array = awkward(dtype, length);
    for (size_t i = 0; i < length; ++i) {
      if (!(std::abs(array.get(i)) < 1e18F)) array.set(i, 0);
    }
    return array;
  };
  const auto tiny = [&](DType dtype, size_t length) { return normal(dtype, length, 1e-22F); };
  expect_the_references_bits(1100, any, any);
  expect_the_references_bits(1100, any, tame);
  expect_the_references_bits(1100, tame, tiny);
}

using CompactState = SeededTest;

TEST_F(CompactState, TheCurveRisesAndIsUndoneExactly) {
  for (int i = 1; i <= 255; ++i) {
    const auto code = static_cast<float>(i);
    EXPECT_GT(reference::expand(code), reference::expand(code - 1));
    EXPECT_EQ(reference::compress(reference::expand(code)), code);
    const float between = (reference::expand(code) + reference::expand(code - 1)) / 2;
    EXPECT_EQ(reference::compress(between), code - 0.5F) << "a bend would bias the rounding";
  }
}

TEST_F(CompactState, FollowsExactStateOnGradientsOfAnySize) {
  constexpr size_t kElements = 512;
  const AdamOptions options{.eps = 0, .weight_decay = 0};
  for (const float size : {1e-15F, 1e-8F, 1.0F, 1e12F}) {
    Compact compact(Array(kFp32, kElements));
    Exact exact(Array(kFp32, kElements));
    for (int step = 0; step < 300; ++step) {
      const Array gradient = normal(kFp32, kElements, size);
      compact.step(options, gradient);
      exact.step(options, gradient);
    }
    EXPECT_LT(error_of(compact, exact), 0.05) << "gradients of about " << size;
  }
}

TEST_F(CompactState, AnOutlierInAGroupNeitherZeroesNorThrowsTheOthers) {
  constexpr size_t kElements = 16 * kGroupElements;
  const AdamOptions options{.lr = 1, .eps = 0, .weight_decay = 0};
  for (const float outlier : {1e2F, 1e5F, 1e9F}) {
    SCOPED_TRACE(outlier);
    Compact compact(Array(kFp32, kElements));
    Exact exact(Array(kFp32, kElements));
    for (int step = 0; step < 200; ++step) {
      Array gradient = normal(kFp32, kElements);
      for (size_t i = 0; i < kElements; i += kGroupElements)
        gradient.set(i, gradient.get(i) * outlier);
      const Array before = compact.weight;
      compact.step(options, gradient);
      exact.step(options, gradient);
      for (size_t i = 0; i < kElements; ++i) {
        ASSERT_GT(compact.root(i), 0);
        ASSERT_LT(std::abs(compact.value(i) - before.get(i)), 7.3) << "exact Adam's largest step";
      }
    }
    EXPECT_LT(error_of(compact, exact, 0, kGroupElements), 0.05);
    if (outlier <= 1e2F) {
      EXPECT_LT(error_of(compact, exact, 1, kGroupElements), 0.35);
    }
  }
}

TEST_F(CompactState, ASlowlyFallingVDoesNotFreezeBesideASteadyOne) {
  constexpr size_t kElements = 32 * kGroupElements;
  Compact compact(Array(kFp32, kElements));
  Exact exact(Array(kFp32, kElements));
  Array gradient = filled(kFp32, kElements, 1);
  for (int step = 0; step < 4000; ++step) {
    for (size_t i = 1; step == 3000 && i < kElements; i += 2) gradient.set(i, 0);
    compact.step({}, gradient);
    exact.step({}, gradient);
  }
  double mean = 0;
  for (size_t i = 1; i < kElements; i += 2) mean += compact.root(i) * 2.0 / kElements;
  ASSERT_LT(std::sqrt(exact.v[1]), 0.6);
  EXPECT_NEAR(mean / std::sqrt(exact.v[1]), 1, 0.02);
}

TEST_F(CompactState, ChangesFarBelowTheMastersLastPlaceAddUp) {
  constexpr size_t kElements = 1024;
  Compact compact(filled(kBf16, kElements, 1));
  // The last place of a master just below 1 is 1.5e-5.
  for (int step = 0; step < 1000; ++step) {
    compact.step({.lr = 1e-4, .weight_decay = 0.01}, Array(kBf16, kElements));
  }
  double lost = 0;
  for (size_t i = 0; i < kElements; ++i) lost += (1.0 - compact.value(i)) / kElements;
  EXPECT_NEAR(lost, 1e-3, 5e-5);
}

// Rows of 20 lie across groups, so each rare row shares its scales with a frequent one.
TEST_F(CompactState, EmbeddingRowsThatAreRarelyTouchedMoveAsExactOnesDo) {
  constexpr size_t kRows = 32;
  for (const size_t width : {20, 64}) {
    SCOPED_TRACE(width);
    const AdamOptions options{.weight_decay = 0};
    Compact compact(Array(kFp32, kRows * width));
    Exact exact(Array(kFp32, kRows * width));
    for (int step = 0; step < 2400; ++step) {
      Array gradient = normal(kFp32, kRows * width, 1e-3F);
      for (size_t i = 0; i < gradient.size(); ++i) {
        const size_t row = i / width;
        if (row == 1 || (row % 2 == 1 && step % 800 != 0)) gradient.set(i, 0);
      }
      compact.step(options, gradient);
      exact.step(options, gradient);
    }
    for (size_t i = width; i < 2 * width; ++i) EXPECT_EQ(compact.value(i), 0) << "never touched";
    for (size_t i = 0; i < kRows * width; ++i) {
      EXPECT_NE(std::fpclassify(compact.m(i)), FP_SUBNORMAL);
    }
    for (const size_t column : {size_t{0}, width / 2, width - 1}) {
      EXPECT_LT(error_of(compact, exact, 3 * width + column, 2 * width), 0.25) << column;
    }
  }
}

TEST_F(CompactState, AnOverflowSpoilsNoNeighbour) {
  Compact compact(Array(kFp32, kGroupElements));
  Array gradient = filled(kFp32, kGroupElements, 1);
  gradient.set(3, 1e30F);
  const AdamOptions options{.lr = 1, .eps = 0, .weight_decay = 0};
  for (int step = 0; step < 3; ++step) compact.step(options, gradient);
  EXPECT_NEAR(compact.value(4), -3, 1e-4);
  EXPECT_EQ(compact.value(3), 0) << "as with an infinite v in exact state";
}

}  // namespace
}  // namespace spillway::optim::testing
