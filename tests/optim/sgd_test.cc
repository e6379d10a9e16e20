#include "optim/sgd.h"

#include "optim/sgd_reference.h"
#include "tests/optim/kernel_fixture.h"

namespace spillway::optim::testing {
namespace {

struct SgdParameter {
  UpdateArrays arrays(const Array& gradient, const SgdOptions& options) {
    return {.first = 96,
            .elements = weight.size(),
            .weight_dtype = weight.dtype(),
            .gradient_dtype = gradient.dtype(),
            .weight = weight.data(),
            .master = master.data(),
            .gradient = gradient.data(),
            .state = {options.momentum != 0 ? momentum.data() : nullptr}};
  }

  Array weight, master, momentum;
};

constexpr std::array<SgdOptions, 3> kSgdVariants = {{
    {.lr = 0.1},
    {.lr = 0.1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.01},
    {.lr = 0.1, .momentum = 0.5, .nesterov = true},
}};

class SgdKernel : public TargetTest {
 protected:
  static void expect_steps_match_reference(SgdParameter actual, const Array& gradient,
                                           const SgdOptions& options, StateFormat format) {
    SgdParameter expected = actual;
    for (uint64_t step = 1; const float scale : {1.0f, 0.37f, 1e-5f}) {
      const auto c = SgdCoefficients::make({options, step, 7, scale, step > 1});
      ++step;
      sgd_update(c, format, actual.arrays(gradient, options));
      reference::sgd_update(c, format, expected.arrays(gradient, options));
      EXPECT_TRUE(same_bits(actual.weight, expected.weight));
      EXPECT_TRUE(same_bits(actual.master, expected.master));
      EXPECT_TRUE(same_bits(actual.momentum, expected.momentum));
    }
  }
};
SPILLWAY_TEST_ON_EVERY_TARGET(SgdKernel);

TEST_P(SgdKernel, MatchesTheReferenceAtEveryLengthWithSpecialValues) {
  for (const auto& [weight, gradient] : kWeightAndGradientDTypes) {
    for (const StateFormat format : {StateFormat::kExact, StateFormat::kCompact}) {
      for (const SgdOptions& options : kSgdVariants) {
        SCOPED_TRACE(to_string(weight) + ", " + to_string(gradient) + ", " +
                     optim::describe(options));
        for (const size_t n : awkward_lengths()) {
          expect_steps_match_reference(
              {awkward(weight, n), awkward(DType::kFloat32, n), awkward(DType::kFloat32, n)},
              awkward(gradient, n), options, format);
          if (HasFailure()) return;
        }
      }
    }
  }
}

}  // namespace
}  // namespace spillway::optim::testing
