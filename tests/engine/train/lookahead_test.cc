// Working ahead takes the update's reads out of the step, and changes no bit whatever happens.

#include <cmath>
#include <ranges>

#include "tests/engine/checkpoint/checkpoint_fixture.h"
#include "tests/support/thread_ranks.h"

namespace spillway::testing {
namespace {

// Layers whose gradients are clipped at every step, under a rate that falls.
struct FineTune {
  static constexpr size_t kEach = 20'011;

  FineTune(Engine made, DType type, const RuleOptions& rule)
      : engine(std::move(made)), dtype(type), options(rule), layers(6) {
    for (Parameter& layer : layers) {
      layer = must(engine.add_parameter({"w", dtype, kEach}, options));
      must(write_all(engine, layer.weights, values(1)));
    }
  }

  ByteVector values(float size) {
    ByteVector bytes(kEach * size_of(dtype));
    for (size_t i = 0; i < kEach; ++i) {
      optim::store_element(dtype, bytes.data(), i,
                           size * (static_cast<float>(random() % 2000) / 1000 - 0.9995F));
    }
    return bytes;
  }

  void backward(float size = 1) {
    size *= 1 + static_cast<float>(random() % 100) / 500;
    for (size_t i = layers.size(); i-- > 0;) {
      const ByteVector gradient = values(size);
      must(engine.accumulate(layers[i].gradient, std::as_bytes(std::span(gradient))));
    }
    must(engine.end_backward());
    // All that can be worked out ahead then has been.
    if (patient) must(engine.synchronize());
  }

  void clear() {
    for (const Parameter& layer : layers) must(engine.clear(layer.gradient));
  }

  void step() {
    if (clips) must(engine.clip_grad_norm(layers, 1));
    const RuleGroup group{layers, options};
    must(engine.step({&group, 1}));
    if (clips)
      options = optim::with_learning_rate(options, optim::learning_rate_of(options) * 0.99);
    clear();
    must(engine.synchronize());
  }

  // Returns the share of the last step's update that was done ahead.
  double train(int steps, int micro_batches = 1) {
    uint64_t before = 0;
    for (int i = 0; i < steps; ++i) {
      before = engine.stats().ahead_elements;
      for (int pass = 0; pass < micro_batches; ++pass) backward();
      step();
    }
    return static_cast<double>((engine.stats().ahead_elements - before) * engine.ranks()) /
           static_cast<double>(layers.size() * kEach);
  }

  std::vector<CheckpointPart> parts() {
    CheckpointPart all{"all", &engine};
    for (size_t i = 0; i < layers.size(); ++i) {
      all.tensors.push_back({std::to_string(i), layers[i].weights});
      all.states.push_back({std::to_string(i), layers[i].state});
    }
    return {all};
  }

  // The weights alone, so that no log is folded.
  std::vector<ByteVector> weights() {
    std::vector<ByteVector> all;
    all.reserve(layers.size());
    for (const Parameter& layer : layers)
      all.push_back(must(read_all(engine, layer.weights, kEach * size_of(dtype))));
    return all;
  }

  std::vector<float> masters() {
    std::vector<float> all(layers.size() * kEach);
    for (size_t i = 0; i < layers.size(); ++i)
      must(engine.read_masters(layers[i].weights, std::span(all).subspan(i * kEach, kEach)));
    return all;
  }

  Engine engine;
  DType dtype;
  RuleOptions options;
  std::vector<Parameter> layers;
  std::mt19937 random{1};
  bool clips = true;
  bool patient = true;
};

class LookaheadTest : public CheckpointTest {
 protected:
  using Script = std::function<void(FineTune&)>;

  Config with_ahead(std::optional<bool> ahead) const {
    Config made = own;
    made.update_ahead = ahead;
    return made;
  }

  // Does the same with and without working ahead, and returns the statistics of the first.
  Stats expect_same(const Script& script, DType dtype = DType::kBFloat16,
                    const RuleOptions& rule = AdamOptions{.lr = 2e-5}) const {
    FineTune ahead(must(Engine::create(with_ahead(true))), dtype, rule);
    FineTune plain(must(Engine::create(with_ahead(false))), dtype, rule);
    script(ahead);
    script(plain);
    EXPECT_TRUE(ahead.weights() == plain.weights());
    EXPECT_TRUE(ahead.masters() == plain.masters());
    EXPECT_EQ(plain.engine.stats().guessed_steps, 0);
    return ahead.engine.stats();
  }

  Config own = [this] {
    Config made = config_of(StateFormat::kExact, Bytes::kib(384));
    made.log_length = 4;
    return made;
  }();
};

TEST_F(LookaheadTest, AllButThePiecesThatFoldAreDoneAheadForEveryRuleAndFormat) {
  for (const StateFormat format : {StateFormat::kExact, StateFormat::kCompact}) {
    own.state = format;
    own.host_budget = Bytes::kib(format == StateFormat::kExact ? 384 : 192);
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      // Compact state with amsgrad has too many arrays for a log.
      const bool amsgrad = format == StateFormat::kExact;
      for (const RuleOptions& rule : {RuleOptions(AdamOptions{.lr = 1e-5, .amsgrad = amsgrad}),
                                      RuleOptions(SgdOptions{.lr = 1e-3, .momentum = 0.9})}) {
        SCOPED_TRACE(to_string(dtype) + ", " + optim::describe(rule));
        const Stats stats = expect_same([](FineTune& run) { run.train(12); }, dtype, rule);
        EXPECT_EQ(stats.guessed_steps, 10);
        EXPECT_EQ(stats.wrong_guesses, 0);
        EXPECT_GT(stats.ahead_elements, stats.updated_elements / 3);
      }
    }
  }
}

TEST_F(LookaheadTest, TheStepThenReadsLittle) {
  std::array<uint64_t, 2> read{};
  for (const bool ahead : {false, true}) {
    FineTune run(must(Engine::create(with_ahead(ahead))), DType::kBFloat16,
                 AdamOptions{.lr = 2e-5});
    run.train(8);
    for (int step = 0; step < 4; ++step) {
      run.backward();
      const uint64_t before = run.engine.stats().disk_read_bytes;
      run.step();
      read.at(ahead) += run.engine.stats().disk_read_bytes - before;
    }
  }
  EXPECT_LT(read[1], read[0] * 6 / 10);
}

TEST_F(LookaheadTest, Fp32WeightsNeedInputsThatRepeat) {
  EXPECT_EQ(expect_same([](FineTune& run) { run.train(6); }, DType::kFloat32).guessed_steps, 0);
  const Stats steady = expect_same(
      [](FineTune& run) {
        run.clips = false;
        run.train(6);
      },
      DType::kFloat32);
  EXPECT_GT(steady.ahead_elements, 0);
  EXPECT_EQ(steady.wrong_guesses, 0);
}

TEST_F(LookaheadTest, OnlyTheLastMicroBatchIsTakenForComplete) {
  for (const bool wide : {false, true}) {
    own.accumulate_in_fp32 = wide;
    const Stats stats = expect_same([](FineTune& run) { run.train(8, 3); });
    EXPECT_GT(stats.ahead_elements, stats.updated_elements / 4) << wide;
    EXPECT_EQ(stats.wrong_guesses, 0);
  }
}

TEST_F(LookaheadTest, GradientsMayBeWrittenInPlace) {
  const Stats stats = expect_same([](FineTune& run) {
    for (int step = 0; step < 8; ++step) {
      for (const Parameter& layer : run.layers) {
        const Lease lease = must(run.engine.lease(layer.gradient, Access::kOverwrite));
        std::ranges::copy(run.values(1), lease.as<uint8_t>().begin());
      }
      must(run.engine.synchronize());
      run.step();
    }
  });
  EXPECT_GT(stats.ahead_elements, stats.updated_elements / 4);
}

TEST_F(LookaheadTest, NothingThatHappensBeforeTheStepShows) {
  const auto one_value = [](FineTune& run, TensorId tensor, float value) {
    const uint16_t bits = float_to_bf16(value);
    must(run.engine.write(tensor, std::as_bytes(std::span(&bits, 1)), 12'345));
  };
  const auto with_rate = [](double factor) {
    return [factor](FineTune& run) { std::get<AdamOptions>(run.options).lr *= factor; };
  };
  // Each with whether it makes the guess wrong.
  const std::vector<std::tuple<std::string, bool, Script>> events = {
      {"a spike", true, [&](FineTune& run) { one_value(run, run.layers[0].gradient, 3000); }},
      {"a NaN", true, [&](FineTune& run) { one_value(run, run.layers[0].gradient, NAN); }},
      {"another pass", true, [](FineTune& run) { run.backward(0.1F); }},
      {"an edited gradient", true,
       [&](FineTune& run) { one_value(run, run.layers[2].gradient, 1); }},
      {"an edited weight", true, [&](FineTune& run) { one_value(run, run.layers[2].weights, 1); }},
      {"a gradient that is read after clipping", true,
       [](FineTune& run) {
         must(run.engine.clip_grad_norm(run.layers, 1));
         must(read_all(run.engine, run.layers[1].gradient, 2 * FineTune::kEach));
       }},
      {"another rate", true, with_rate(30)},
      {"nearly the same rate", false, with_rate(0.995)},
      {"other betas", true, [](FineTune& run) { std::get<AdamOptions>(run.options).beta1 = 0.5; }},
      {"a new array", false,
       [](FineTune& run) { std::get<AdamOptions>(run.options).amsgrad = true; }},
      {"a save", false, [&](FineTune& run) { must(save_checkpoint(path, run.parts())); }},
      {"a save behind the run", false,
       [&](FineTune& run) { must(save_checkpoint_async(path, run.parts())); }},
      {"a load", true, [&](FineTune& run) { must(load_checkpoint(folder / "old", run.parts())); }},
      {"no step", false, [](FineTune& run) { run.clear(), run.backward(); }},
      {"an unused layer", false,
       [](FineTune& run) { must(run.engine.clear(run.layers[3].gradient)); }},
      {"less memory", false,
       [](FineTune& run) { must(run.engine.set_budgets({.host = Bytes::kib(96)})); }},
      {"less disk", false,
       [](FineTune& run) { must(run.engine.set_budgets({.disk = Bytes::kib(2200)})); }}};
  for (const auto& [name, wrong, event] : events) {
    for (const bool patient : {true, false}) {
      SCOPED_TRACE(name);
      const Stats stats = expect_same([&, &happen = event](FineTune& run) {
        run.train(2);
        must(save_checkpoint(folder / "old", run.parts()));
        run.train(4);
        run.patient = patient;
        run.backward();
        happen(run);
        run.step();
        run.train(1);
      });
      EXPECT_GT(stats.ahead_elements, 0);
      if (patient) {
        EXPECT_EQ(stats.wrong_guesses > 0, wrong);
      }
    }
  }
}

TEST_F(LookaheadTest, ASaveBehindTheRunHasTheWeightsOfItsMoment) {
  FineTune run(must(Engine::create(with_ahead(true))), DType::kBFloat16, AdamOptions{.lr = 1e-4});
  run.train(6);
  const std::vector<ByteVector> then = run.weights();
  run.backward();
  PendingSave saving = must(save_checkpoint_async(path, run.parts()));
  run.step();
  run.train(2);
  must(saving.wait());
  must(load_checkpoint(path, run.parts()));
  EXPECT_TRUE(run.weights() == then);
}

TEST_F(LookaheadTest, AStepThatComesAgainAfterALoadIsNotTakenForDone) {
  own.threads = 1;
  expect_same([&](FineTune& run) {
    run.train(5);
    for (int round = 0; round < 8; ++round) {
      must(save_checkpoint(path, run.parts()));
      run.train(1);
      must(load_checkpoint(path, run.parts()));
      run.backward();
      const ByteVector gradient = run.values(1);
      must(run.engine.clip_grad_norm(run.layers, 1));
      must(run.engine.step(run.layers, std::get<AdamOptions>(run.options)));
      // The next gradients come while that update is still in the queue.
      run.clear();
      for (const Parameter& layer : run.layers | std::views::reverse)
        must(run.engine.accumulate(layer.gradient, std::as_bytes(std::span(gradient))));
      must(run.engine.synchronize());
      run.step();
    }
  });
}

TEST_F(LookaheadTest, AGradientMayServeTwoStatesAndChangeInBetween) {
  expect_same([](FineTune& run) {
    constexpr size_t kHalf = 8192;
    const TensorId weights = run.layers[0].weights;
    constexpr size_t kCrowdBytes = 1 << 20;
    const TensorId crowd = add_random(run.engine, kCrowdBytes, 1);
    std::array<Parameter, 2> halves;
    for (size_t i = 0; i < 2; ++i)
      halves[i] = {weights, {}, must(run.engine.add_state(weights, kHalf)), i * kHalf};
    for (int step = 0; step < 10; ++step) {
      // This pushes the state out of memory, so that it has a log.
      must(read_all(run.engine, crowd, kCrowdBytes));
      const TensorId gradient = must(run.engine.add_gradient(weights, kHalf));
      const ByteVector values = run.values(1);
      const auto bytes = std::as_bytes(std::span(values));
      must(run.engine.accumulate(gradient, bytes.first(2 * kHalf)));
      must(run.engine.synchronize());
      for (Parameter& half : halves) {
        half.gradient = gradient;
        must(run.engine.step({&half, 1}, {.lr = 1e-3}));
        must(run.engine.write(gradient, bytes.last(2 * kHalf)));
      }
      run.engine.remove(gradient);
    }
  });
}

TEST_F(LookaheadTest, APlanCountsItsRoomOnce) {
  FineTune run(must(Engine::create(with_ahead(true))), DType::kBFloat16, AdamOptions{.lr = 2e-5});
  ASSERT_GT(run.train(6), 0.5);
  const uint64_t used_bytes = run.engine.stats().disk.used_bytes;
  const std::function<absl::Status()> step = [&] {
    run.train(1);
    return absl::OkStatus();
  };
  const Plan plan = must(run.engine.plan({&step, 1}));
  EXPECT_EQ(plan.disk.total_bytes, used_bytes);
}

TEST_F(LookaheadTest, ItNeverReadsWhatHasBeenRemovedOrKeepsItsRoom) {
  FineTune run(must(Engine::create(with_ahead(true))), DType::kBFloat16, AdamOptions{.lr = 2e-5});
  ASSERT_GT(run.train(6), 0.5);
  run.patient = false;
  run.backward();
  for (const Parameter& layer : run.layers) {
    run.engine.remove(layer.state);
    run.engine.remove(layer.gradient);
    run.engine.remove(layer.weights);
  }
  must(run.engine.set_budgets({.disk = Bytes(0)}));
  EXPECT_EQ(run.engine.stats().disk.used_bytes, 0);
}

TEST_F(LookaheadTest, WeightsThatDependOnTheScaleTooOftenAreLeftToTheStep) {
  const Stats stats =
      expect_same([](FineTune& run) { run.train(6); }, DType::kBFloat16, AdamOptions{.lr = 0.05});
  EXPECT_EQ(stats.ahead_elements, 0);
  EXPECT_EQ(stats.wrong_guesses, 0);
}

TEST_F(LookaheadTest, EachRankWorksAheadOnItsShare) {
  std::array<std::vector<ByteVector>, 2> weights;
  own.host_budget = Bytes::kib(400);
  for (const bool ahead : {false, true}) {
    ThreadRanks(2).run([&](int /*rank*/, const auto& ranks) {
      FineTune run(must(Engine::create(with_ahead(ahead), ranks)), DType::kBFloat16,
                   AdamOptions{.lr = 2e-5});
      for (int step = 0; step < 10; ++step) {
        run.backward();
        // The other rank's gradients have then arrived.
        must(run.engine.clip_grad_norm(run.layers, INFINITY));
        must(run.engine.synchronize());
        run.step();
      }
      const Stats stats = run.engine.stats();
      EXPECT_EQ(stats.ahead_elements > stats.updated_elements / 4, ahead);
      const std::vector<ByteVector> seen = run.weights();
      if (run.engine.rank() == 0) weights.at(ahead) = seen;
    });
  }
  EXPECT_TRUE(weights[0] == weights[1]);
}

TEST(Guesser, FollowsTheScaleAndTheSchedule) {
  engine::Guesser guesser;
  int right = 0;
  std::mt19937 random(1);
  for (uint64_t step = 1; step <= 300; ++step) {
    const auto time = static_cast<double>(step);
    const double lr = 1e-4 * std::min(time / 30, std::cos(time / 200));
    const double norm = std::lognormal_distribution(2 - time / 300, 0.2)(random);
    const optim::UpdateInputs inputs{AdamOptions{.lr = lr}, step, 0, static_cast<float>(1 / norm)};
    const auto guess = guesser.guess(inputs, DType::kBFloat16);
    right += guess && guess->covers(inputs) ? 1 : 0;
    if (guess && step > 40) {
      EXPECT_LT(optim::learning_rate_of(guess->high.options), 1.3 * lr);
    }
    guesser.note(inputs);
  }
  EXPECT_GT(right, 280);
}

}  // namespace
}  // namespace spillway::testing
