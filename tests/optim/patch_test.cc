// A patch gives the kernel's bits for every update that its guess covers.

#include "optim/patch.h"

#include "optim/compact.h"
#include "optim/split_master.h"
#include "tests/optim/kernel_fixture.h"

namespace spillway::optim::testing {
namespace {

// More than one block of a patch, and no multiple of anything.
constexpr size_t kElements = 4099 + 77;

struct Piece {
  UpdateArrays arrays(size_t begin = 0, size_t end = kElements) {
    UpdateArrays made{64 + begin, end - begin, weight.dtype(), gradient.dtype()};
    const auto at = [](Array& array, size_t bytes) {
      return static_cast<std::byte*>(array.data()) + bytes;
    };
    made.weight = at(weight, begin * size_of(weight.dtype()));
    made.gradient = at(gradient, begin * size_of(gradient.dtype()));
    if (const size_t bytes = master_bytes(weight.dtype(), rule->format))
      made.master = at(master, begin * bytes);
    for (size_t i = 0; i < rule->arrays_for(options); ++i)
      made.state[i] = at(state[i], rule->arrays[i].bytes_of(begin));
    return made;
  }

  const UpdateRule* rule;
  RuleOptions options;
  Array weight, gradient, master;
  std::array<Array, kMaxStateArrays> state;
};

std::vector<RuleOptions> every_rule() {
  std::vector<RuleOptions> all = {
      AdamOptions{.lr = 2e-5},
      AdamOptions{.lr = 1e-4, .beta1 = 0, .beta2 = 0},
      AdamOptions{.lr = 0.5, .weight_decay = 2},  // the weight's factor changes its sign
      SgdOptions{.lr = 1e-3},
      SgdOptions{.lr = 1e-2, .momentum = 0.9, .dampening = 1.5, .weight_decay = 0.01},
      SgdOptions{.lr = 1e-3, .momentum = 0.5, .nesterov = true}};
  for (const AdamOptions& variant : every_variant()) all.emplace_back(variant);
  return all;
}

class Patches : public TargetTest {
 protected:
  float pick(std::initializer_list<float> values) {
    return values.begin()[random_() % values.size()];
  }
  double share() { return std::uniform_real_distribution<double>()(random_); }

  // As in the middle of a run.
  Piece trained(const RuleOptions& options, StateFormat format, DType weight, DType gradient) {
    const Array zeros(DType::kFloat32, kElements);
    Piece piece{&UpdateRule::of(options, format), options, normal(weight, kElements, 0.05F),
                Array(gradient, kElements),       zeros,   {zeros, zeros, zeros}};
    for (uint64_t step = 1; step <= 12; ++step) {
      piece.gradient = normal(gradient, kElements, 0.01F);
      piece.rule->update({options, step, 7, 0.5F, step > 1}, piece.arrays());
    }
    piece.gradient = normal(gradient, kElements, 0.01F);
    return piece;
  }

  // Gives many elements moments and gradients that vanish, cancel or are subnormal.
  void make_hard(Piece& piece) {
    const bool exact_adam = piece.rule == &UpdateRule::of(RuleKind::kAdam, StateFormat::kExact);
    for (size_t i = 0; i < kElements; ++i) {
      const float tiny = pick({0, 0x1p-149F, 0x1p-127F, 0x1p-75F, 0x1p-24F, 1e-8F}) * pick({1, -1});
      const float gradient = piece.gradient.get(i);
      const uint32_t kind = random_() % 12;
      if (kind == 0 || kind == 1) piece.gradient.set(i, tiny);
      if (kind == 1 || kind == 2) piece.weight.set(i, tiny);
      // The gradient and the decay of the weight cancel within the guess.
      if (kind == 3) piece.weight.set(i, -gradient * pick({4, 5, 6}));
      if (!exact_adam) continue;
      if (kind == 1 || kind == 4) piece.state[0].set(i, tiny), piece.state[1].set(i, 0);
      if (kind == 5) piece.state[1].set(i, std::abs(tiny));
      // So do the gradient and the first moment.
      if (kind == 6) piece.state[0].set(i, -gradient * pick({0.04F, 0.055F, 0.07F}));
    }
  }

  // Moves exact bf16 masters so that those inputs leave them within a few last places of a tie.
  void move_to_ties(Piece& piece, const UpdateInputs& inputs) {
    if (piece.weight.dtype() != DType::kBFloat16 || piece.rule->format != StateFormat::kExact)
      return;
    Piece stepped = piece;
    piece.rule->update(inputs, stepped.arrays());
    const MasterFormat format{DType::kBFloat16};
    for (size_t i = 0; i < kElements; i += 2) {
      const float after = format.load(stepped.weight.data(), stepped.master.data(), i);
      const auto tie = std::bit_cast<float>(static_cast<uint32_t>(
          (std::bit_cast<uint32_t>(after) & 0xffff0000) + 0x7ffe + random_() % 5));
      const float before = format.load(piece.weight.data(), piece.master.data(), i);
      format.store(piece.weight.data(), piece.master.data(), i, before + (tie - after));
    }
  }

  static UpdateGuess guess_for(const RuleOptions& options, float least, float most,
                               double lr_leeway, uint64_t step = 13) {
    const double lr = learning_rate_of(options);
    return {{with_learning_rate(options, lr * (1 - lr_leeway)), step, 7, least, step > 1},
            {with_learning_rate(options, lr * (1 + lr_leeway)), step, 7, most, step > 1}};
  }

  static UpdateInputs within(const UpdateGuess& guess, double of_scale, double of_rate) {
    UpdateInputs inputs = guess.low;
    inputs.gradient_scale = std::lerp(guess.low.gradient_scale, guess.high.gradient_scale,
                                      static_cast<float>(of_scale));
    inputs.options = with_learning_rate(inputs.options,
                                        std::lerp(learning_rate_of(guess.low.options),
                                                  learning_rate_of(guess.high.options), of_rate));
    return inputs;
  }

  // The patch is made and applied in parts that differ.
  void expect_exact(Piece piece, const UpdateGuess& guess) {
    std::vector<std::byte> patch;
    extend_patch(*piece.rule, guess, piece.arrays(0, 32), patch);
    extend_patch(*piece.rule, guess, piece.arrays(32), patch);
    for (int trial = 0; trial < 8; ++trial) {
      const UpdateInputs inputs =
          trial < 4 ? within(guess, trial & 1, trial >> 1) : within(guess, share(), share());
      ASSERT_TRUE(guess.covers(inputs));
      Piece expected = piece;
      Piece patched = piece;
      piece.rule->update(inputs, expected.arrays());
      const size_t cut = 32 * (random_() % (kElements / 32));
      apply_patch(*piece.rule, inputs, patch, patched.arrays(cut));
      apply_patch(*piece.rule, inputs, patch, patched.arrays(0, cut));
      ASSERT_TRUE(same_bits(patched.weight, expected.weight)) << "trial " << trial;
    }
  }

  void for_every_kind(const std::function<void(const Piece&)>& check) {
    for (const auto& [weight, gradient] : kWeightAndGradientDTypes) {
      for (const StateFormat format : {StateFormat::kExact, StateFormat::kCompact}) {
        for (const RuleOptions& options : every_rule()) {
          SCOPED_TRACE(to_string(weight) + ", " + to_string(gradient) + ", " +
                       optim::describe(options) +
                       (format == StateFormat::kCompact ? ", compact" : ""));
          check(trained(options, format, weight, gradient));
          if (HasFailure()) return;
        }
      }
    }
  }

 private:
  std::mt19937 random_{static_cast<uint32_t>(GTEST_FLAG_GET(random_seed))};
};
SPILLWAY_TEST_ON_EVERY_TARGET(Patches);

TEST_P(Patches, HoldAtTiesFlippingSignsAndVanishingMoments) {
  for_every_kind([&](Piece piece) {
    make_hard(piece);
    for (const UpdateGuess& guess :
         {guess_for(piece.options, 0.3F, 0.8F, 0.01), guess_for(piece.options, 1, 1, 0),
          guess_for(piece.options, 0.499F, 0.501F, 0, 1), guess_for(piece.options, 0, 3, 1)}) {
      move_to_ties(piece, within(guess, pick({0, 1}), pick({0, 1})));
      expect_exact(piece, guess);
    }
  });
}

TEST_P(Patches, HoldForAnyBitsAtAll) {
  for_every_kind([&](Piece piece) {
    piece.gradient = awkward(piece.gradient.dtype(), kElements);
    expect_exact(piece, guess_for(piece.options, 0, 1e30F, 0));
    piece.weight = awkward(piece.weight.dtype(), kElements);
    piece.master = awkward(DType::kFloat32, kElements);
    for (Array& array : piece.state) array = awkward(DType::kFloat32, kElements);
    expect_exact(piece, guess_for(piece.options, 0.3F, 0.8F, 0.01));
    expect_exact(piece, guess_for(piece.options, 1, 1, 0));
  });
}

TEST_P(Patches, DecideNearlyAllWeightsOfAFineTune) {
  const AdamOptions options{.lr = 2e-5};
  for (const StateFormat format : {StateFormat::kExact, StateFormat::kCompact}) {
    Piece piece = trained(options, format, DType::kBFloat16, DType::kBFloat16);
    const UpdateGuess guess = guess_for(options, 0.5F / 1.6F, 0.5F * 1.6F, 0.01);
    std::vector<Verdict> verdicts(kElements);
    Array weights = piece.weight;
    judge_update(*piece.rule, guess, piece.arrays(), verdicts.data(), weights.data());
    EXPECT_LT(std::ranges::count(verdicts, Verdict::kUndecided), kElements / 12);
    std::vector<std::byte> patch;
    extend_patch(*piece.rule, guess, piece.arrays(), patch);
    EXPECT_LT(patch.size(), 3 * kElements / 2);
  }
}

TEST(UpdateGuess, CoversNothingBeyondItsEnds) {
  const UpdateGuess guess{{AdamOptions{.lr = 1}, 5, 7, 0.25F}, {AdamOptions{.lr = 2}, 5, 7, 0.5F}};
  EXPECT_TRUE(guess.covers({AdamOptions{.lr = 2}, 5, 7, 0.25F}));
  for (const UpdateInputs& other : std::initializer_list<UpdateInputs>{
           {AdamOptions{.lr = std::nextafter(2.0, 3.0)}, 5, 7, 0.25F},
           {AdamOptions{.lr = std::nextafter(1.0, 0.0)}, 5, 7, 0.25F},
           {AdamOptions{.lr = 1}, 5, 7, std::nextafter(0.25F, 0.0F)},
           {AdamOptions{.lr = 1}, 5, 7, std::nextafter(0.5F, 1.0F)},
           {AdamOptions{.lr = 1}, 5, 7, NAN},
           {AdamOptions{.lr = 1, .beta1 = 0.8}, 5, 7, 0.25F},
           {SgdOptions{.lr = 1}, 5, 7, 0.25F},
           {AdamOptions{.lr = 1}, 6, 7, 0.25F},
           {AdamOptions{.lr = 1}, 5, 8, 0.25F},
           {AdamOptions{.lr = 1}, 5, 7, 0.25F, true}}) {
    EXPECT_FALSE(guess.covers(other)) << optim::describe(other.options);
  }
}

}  // namespace
}  // namespace spillway::optim::testing
