#include "optim/adam.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "optim/adam_reference.h"
#include "optim/split_master.h"
#include "tests/optim/kernel_fixture.h"

namespace spillway::optim::testing {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Long enough for the main loop, and odd so that there is a tail.
constexpr size_t kLength = 163;

// A parameter, with the state that it has before its first step.
struct Parameter {
  explicit Parameter(Array initial)
      : weight(std::move(initial)),
        master(weight.dtype() == DType::kBFloat16 ? DType::kBFloat16 : DType::kFloat32,
               weight.size(), 1),
        m(DType::kFloat32, weight.size(), 2),
        v(DType::kFloat32, weight.size(), 3),
        v_max(DType::kFloat32, weight.size(), 5) {}

  AdamArrays arrays(const Array& gradient, bool amsgrad = false) {
    return {.elements = weight.size(),
            .weight_dtype = weight.dtype(),
            .gradient_dtype = gradient.dtype(),
            .weight = weight.data(),
            .master = master_bytes(weight.dtype()) > 0 ? master.data() : nullptr,
            .gradient = gradient.data(),
            .m = m.floats(),
            .v = v.floats(),
            .v_max = amsgrad ? v_max.floats() : nullptr};
  }

  float master_value(size_t i) { return reference::load_master(arrays(weight), i); }

  Array weight, master, m, v, v_max;
};

void expect_same(const Parameter& actual, const Parameter& expected) {
  EXPECT_TRUE(same_bits(actual.weight, expected.weight));
  EXPECT_TRUE(same_bits(actual.master, expected.master));
  EXPECT_TRUE(same_bits(actual.m, expected.m));
  EXPECT_TRUE(same_bits(actual.v, expected.v));
  EXPECT_TRUE(same_bits(actual.v_max, expected.v_max));
}

Array filled(DType dtype, size_t elements, float value) {
  Array array(dtype, elements);
  for (size_t i = 0; i < elements; ++i) array.set(i, value);
  return array;
}

class AdamKernel : public TargetTest {
 protected:
  void expect_steps_match_reference(Parameter actual, const Array& gradient,
                                    const AdamOptions& options) {
    SCOPED_TRACE(describe(actual.weight.dtype(), gradient.dtype(), options));
    Parameter expected = actual;
    uint64_t step = 0;
    for (const float scale : {1.0f, 0.37f, 1e-5f}) {
      const auto coefficients = AdamCoefficients::make(options, ++step, scale);
      adam_update(coefficients, actual.arrays(gradient, options.amsgrad));
      reference::adam_update(coefficients, expected.arrays(gradient, options.amsgrad));
      expect_same(actual, expected);
    }
  }
};
SPILLWAY_TEST_ON_EVERY_TARGET(AdamKernel);

TEST_P(AdamKernel, MatchesTheReferenceAtEveryLengthAndAlignment) {
  for (const auto& [weight, gradient] : kWeightAndGradientDTypes) {
    for (const AdamOptions& options : every_variant()) {
      for (const size_t n : awkward_lengths()) {
        expect_steps_match_reference(Parameter(normal(weight, n)), normal(gradient, n), options);
        if (HasFailure()) return;
      }
    }
  }
}

TEST_P(AdamKernel, MatchesTheReferenceWithSpecialValuesInEveryArray) {
  for (const auto& [weight, gradient] : kWeightAndGradientDTypes) {
    for (const AdamOptions& options : every_variant()) {
      for (const size_t n : {3, 31, 8191}) {
        Parameter parameter(awkward(weight, n));
        for (Array* state : {&parameter.master, &parameter.m, &parameter.v, &parameter.v_max}) {
          *state = awkward(state->dtype(), n);
        }
        // A negative second moment gives NaN, which would hide everything else.
        for (size_t i = 0; i < n; ++i) parameter.v.set(i, std::abs(parameter.v.get(i)));
        expect_steps_match_reference(parameter, awkward(gradient, n), options);
        if (HasFailure()) return;
      }
    }
  }
}

TEST_P(AdamKernel, GradientScaleIsTheSameAsScalingFirst) {
  for (const auto& [weight, gradient_dtype] : kWeightAndGradientDTypes) {
    Parameter fused(normal(weight, 1001));
    Parameter separate = fused;
    Array gradient = awkward(gradient_dtype, 1001);
    adam_update(AdamCoefficients::make({}, 1, 0.37f), fused.arrays(gradient));
    scale(gradient.values(), 0.37f, gradient.size());
    adam_update(AdamCoefficients::make({}, 1, 1), separate.arrays(gradient));
    expect_same(fused, separate);
  }
}

TEST_P(AdamKernel, StepsTooSmallForTheWeightAddUpInTheMaster) {
  // A steady gradient moves a weight by lr in each step. Below 1, bf16 values are 2^-8 apart and
  // fp16 values 2^-11, so each step alone would round back to 1.
  const AdamOptions options{.lr = 0x1p-16, .weight_decay = 0};
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    ASSERT_EQ(round_to(dtype, 1 - 0x1p-16f), 1);
    Parameter parameter(filled(dtype, kLength, 1));
    const Array gradient = filled(dtype, kLength, 0.5);
    for (uint64_t step = 1; step <= 1024; ++step) {
      adam_update(AdamCoefficients::make(options, step, 1), parameter.arrays(gradient));
    }
    EXPECT_TRUE(same_bits(parameter.weight, filled(dtype, kLength, 1 - 0x1p-6f)));
  }
}

TEST_P(AdamKernel, Bf16MasterFollowsAnFp32WeightExactly) {
  Parameter split(normal(DType::kBFloat16, 1001));
  Parameter whole(Array(DType::kFloat32, 1001));
  for (size_t i = 0; i < 1001; ++i) whole.weight.set(i, split.weight.get(i));
  for (uint64_t step = 1; step <= 20; ++step) {
    const Array gradient = normal(DType::kFloat32, 1001);
    adam_update(AdamCoefficients::make({}, step, 1), split.arrays(gradient));
    adam_update(AdamCoefficients::make({}, step, 1), whole.arrays(gradient));
  }
  for (size_t i = 0; i < 1001; ++i) ASSERT_EQ(split.master_value(i), whole.weight.get(i));
}

TEST_P(AdamKernel, Bf16WeightOverflowsOnlyWithItsMaster) {
  const Array gradient(DType::kBFloat16, kLength);
  for (const float sign : {1.0f, -1.0f}) {
    // 1.003 lands between the largest bf16 that rounds down and the largest float.
    const float largest = sign * bf16_to_float(0x7f7f);
    for (const auto& [factor, expected] : {std::pair(1.003f, largest), {2.0f, sign * kInfinity}}) {
      Parameter parameter(filled(DType::kBFloat16, kLength, largest));
      adam_update({.weight_factor = factor, .eps = 1}, parameter.arrays(gradient));
      EXPECT_TRUE(same_bits(parameter.weight, filled(DType::kBFloat16, kLength, expected)));
    }
  }
}

TEST_P(AdamKernel, Fp16MasterGivesWayOnlyWhereTheWeightWasWritten) {
  Parameter parameter(filled(DType::kFloat16, kLength, 1));
  parameter.master = filled(DType::kFloat32, kLength, 1.0001f);
  for (size_t i = 0; i < kLength; i += 2) parameter.weight.set(i, 0.25);
  adam_update(AdamCoefficients::make({.lr = 0}, 1, 1),
              parameter.arrays(normal(DType::kFloat16, kLength)));
  for (size_t i = 0; i < kLength; ++i)
    EXPECT_EQ(parameter.master.get(i), i % 2 == 0 ? 0.25f : 1.0001f);
}

TEST_P(AdamKernel, ForgetsTheRemaindersOfChangedWeightsAlone) {
  for (const size_t n : awkward_lengths()) {
    std::vector<uint16_t> before(n), weight(n), master(n), expected(n);
    for (size_t i = 0; i < n; ++i) {
      const bool changed = i % 3 == 0;
      before[i] = static_cast<uint16_t>(i * 16);
      weight[i] = static_cast<uint16_t>(changed ? before[i] ^ (0x8000 >> (i % 16)) : before[i]);
      master[i] = static_cast<uint16_t>(0xffff - i);
      expected[i] = changed ? 0 : master[i];
    }
    forget_changed(before.data(), weight.data(), master.data(), n);
    ASSERT_EQ(master, expected);
  }
}

TEST(AdamDeathTest, UnsupportedDTypesAreNotSilentlySkipped) {
  Parameter parameter(Array(DType::kBFloat16, 1));
  const Array gradient(DType::kFloat16, 1);
  EXPECT_DEATH(adam_update({}, parameter.arrays(gradient)), "bf16 weights from fp16 gradients");
}

// Adam as the papers write it, for one value.
struct TextbookAdam {
  double w = 0, m = 0, v = 0, v_max = 0;

  void step(const AdamOptions& o, double t, double g) {
    if (o.decoupled_weight_decay) {
      w -= o.lr * o.weight_decay * w;
    } else {
      g += o.weight_decay * w;
    }
    m += (1 - o.beta1) * (g - m);
    v += (1 - o.beta2) * (g * g - v);
    v_max = std::max(v_max, v);
    const double m_hat = m / (1 - std::pow(o.beta1, t));
    const double v_hat = (o.amsgrad ? v_max : v) / (1 - std::pow(o.beta2, t));
    w -= o.lr * m_hat / (std::sqrt(v_hat) + o.eps);
  }
};

using AdamReference = SeededTest;

TEST_F(AdamReference, AgreesWithTheTextbookInDoublePrecision) {
  constexpr size_t kElements = 200;
  constexpr int kSteps = 30;
  for (const auto& [weight, gradient_dtype] : kWeightAndGradientDTypes) {
    for (const AdamOptions& options : every_variant()) {
      SCOPED_TRACE(describe(weight, gradient_dtype, options));
      Parameter parameter(normal(weight, kElements, 0.2f));
      std::vector<TextbookAdam> expected(kElements);
      for (size_t i = 0; i < kElements; ++i) expected[i].w = parameter.weight.get(i);
      for (int step = 1; step <= kSteps; ++step) {
        // The gradients shrink, or amsgrad would make no difference.
        const Array gradient = normal(gradient_dtype, kElements, 1.0f / static_cast<float>(step));
        reference::adam_update(AdamCoefficients::make(options, step, 2),
                               parameter.arrays(gradient, options.amsgrad));
        for (size_t i = 0; i < kElements; ++i) expected[i].step(options, step, 2 * gradient.get(i));
      }
      // The weights are below 1, and each step may cost them one last place.
      for (size_t i = 0; i < kElements; ++i) {
        ASSERT_NEAR(parameter.master_value(i), expected[i].w, kSteps * 0x1p-24);
      }
    }
  }
}

TEST(SplitMaster, IsLosslessAndShowsTheNearestBf16) {
  for (uint32_t top = 0; top <= 0xffff; ++top) {
    for (const uint32_t bottom : {0x0000, 0x0001, 0x7fff, 0x8000, 0x8001, 0xffff}) {
      const uint32_t bits = top << 16 | bottom;
      if ((bits & 0x7fffffff) >= 0x7f7f8000) continue;
      const SplitMaster halves = split_master(std::bit_cast<float>(bits));
      ASSERT_EQ(std::bit_cast<uint32_t>(join_master(halves)), bits);
      ASSERT_EQ(halves.weight, bottom < 0x8000 ? top : top + 1);
    }
  }
}

TEST(SplitMaster, KeepsFiniteInfiniteAndNanApart) {
  for (const float sign : {1.0f, -1.0f}) {
    const SplitMaster largest = split_master(sign * std::numeric_limits<float>::max());
    EXPECT_EQ(bf16_to_float(largest.weight), sign * 0x1.fep127f);
    EXPECT_EQ(join_master(largest), sign * 0x1.fefffep127f);

    const SplitMaster infinite = split_master(sign * kInfinity);
    EXPECT_EQ(bf16_to_float(infinite.weight), sign * kInfinity);
    EXPECT_EQ(join_master(infinite), sign * kInfinity);
  }
  for (const uint32_t bits : {0x7f800001u, 0x7fffffffu, 0xff800001u, 0xffffffffu}) {
    const SplitMaster nan = split_master(std::bit_cast<float>(bits));
    EXPECT_TRUE(std::isnan(bf16_to_float(nan.weight)));
    EXPECT_TRUE(std::isnan(join_master(nan)));
  }
}

}  // namespace
}  // namespace spillway::optim::testing
