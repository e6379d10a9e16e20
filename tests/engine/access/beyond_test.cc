// What lets a run go beyond the budget: parts of tensors, an elastic budget, and the dry run.

#include <array>
#include <thread>

#include "core/machine.h"
#include "tests/engine/fixture.h"

namespace spillway::testing {
namespace {

using ::testing::HasSubstr;

class Beyond : public ::testing::Test {
 protected:
  static std::vector<float> random_floats(size_t count, unsigned seed) {
    std::mt19937 random(seed);
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    return values;
  }
  static uint64_t traffic_of(const Store& store) {
    return store.stats().disk_read_bytes + store.stats().disk_written_bytes;
  }

  const ScratchDir dir;
  Config config = config_in(dir, Bytes::kib(128));
};

// A model of equal fp32 layers on an engine of its own.
struct Layers {
  static constexpr size_t kElements = 32 << 10;

  explicit Layers(const Config& config) : engine(must(Engine::create(config))) {
    for (Parameter& parameter : parameters) {
      parameter = must(engine.add_parameter({"w", DType::kFloat32, kElements}));
    }
  }

  void forward_and_backward(std::span<const float> gradient, bool synchronize_each = false) {
    for (const Parameter& parameter : parameters) (void)must(engine.lease(parameter.weights));
    for (size_t i = parameters.size(); i-- > 0;) {
      (void)must(engine.lease(parameters[i].weights));
      must(engine.accumulate(parameters[i].gradient, std::as_bytes(gradient)));
      if (synchronize_each) must(engine.synchronize());
    }
  }

  Engine engine;
  std::array<Parameter, 48> parameters;
};

TEST_F(Beyond, StateIsReadAheadWhileBackwardEnds) {
  Layers model(config_in(dir, Bytes::mib(4)));
  Engine& engine = model.engine;
  const std::vector<float> values = random_floats(Layers::kElements, 1);
  for (int step = 0; step < 4; ++step) {
    if (step > 0) must(engine.step(model.parameters, {}));
    for (const Parameter& parameter : model.parameters) must(engine.clear(parameter.gradient));
    model.forward_and_backward(values);
  }
  // The gradients alone exceed the budget, so no state has simply stayed.
  const auto state_bytes = [&] { return engine.stats().host.bytes_by_role.optimizer_state; };
  const uint64_t first_layer = 2 * Layers::kElements * sizeof(float);
  EXPECT_TRUE(eventually([&] { return state_bytes() >= first_layer; })) << state_bytes();
}

TEST_F(Beyond, AGradientThatIsReadAheadStaysUntilItsMicroBatchAddsToIt) {
  Layers model(config_in(dir, Bytes::mib(8)));
  const std::vector<float> values = random_floats(Layers::kElements, 1);
  const auto micro_batches = [&](int count) {
    for (int batch = 0; batch < count; ++batch) {
      model.forward_and_backward(values, /*synchronize_each=*/true);
    }
    return model.engine.stats().disk.traffic_by_role.gradient;
  };
  const Traffic before = micro_batches(3);
  const Traffic after = micro_batches(8);
  const uint64_t written = after.bytes_in - before.bytes_in;
  EXPECT_GT(written, 0);
  EXPECT_LE(after.bytes_out - before.bytes_out, written + written / 20);
}

TEST_F(Beyond, SmallTensorsThatOutgrowTheBudgetAreReadAheadToo) {
  config = config_in(dir, Bytes::mib(1));
  config.thresholds.min_spill_size = Bytes::kib(16);
  Store store = must(Store::create(config));
  const std::vector<TensorId> ids = add_several(store, 2000, 2048);
  const auto pass = [&] {
    for (const TensorId id : ids) (void)must(store.lease(id));
    return store.stats();
  };
  pass();
  const Stats before = pass();
  const Stats after = pass();
  EXPECT_LT(after.demand_read_bytes - before.demand_read_bytes,
            (after.disk_read_bytes - before.disk_read_bytes) / 10);
}

TEST_F(Beyond, PartsOfAGradientInAnyOrderGiveTheBitsAndTheNormOfTheWhole) {
  constexpr size_t kElements = 100'003;
  Engine engine = must(Engine::create(config));
  for (unsigned seed = 0; seed < 12; ++seed) {
    std::mt19937 random(seed);
    const Parameter whole = must(engine.add_parameter({"whole", DType::kFloat32, kElements}));
    const Parameter parts = must(engine.add_parameter({"parts", DType::kFloat32, kElements}));
    for (unsigned micro = 0; micro <= seed % 2; ++micro) {
      std::vector<float> values = random_floats(kElements, seed + micro);
      std::vector<std::pair<size_t, size_t>> cuts;
      for (size_t at = 0; at < kElements; at += cuts.back().second)
        cuts.emplace_back(at, std::min<size_t>(1 + random() % 9000, kElements - at));
      if (seed % 3 == 1) std::ranges::shuffle(cuts, random);
      for (const auto& [at, count] : cuts) {
        const std::span part = std::span(values).subspan(at, count);
        if (seed % 3 == 2 && random() % 2 == 0) {
          std::ranges::fill(part, 0.0F);
        } else {
          must(engine.accumulate(parts.gradient, std::as_bytes(part), at));
        }
      }
      must(engine.accumulate(whole.gradient, std::as_bytes(std::span(values))));
    }
    const uint64_t read_before = engine.stats().disk_read_bytes;
    EXPECT_EQ(must(engine.clip_grad_norm({&parts, 1}, 1e9)).norm,
              must(engine.clip_grad_norm({&whole, 1}, 1e9)).norm);
    EXPECT_TRUE(seed % 3 != 0 || engine.stats().disk_read_bytes == read_before);
    EXPECT_EQ(must(read_all<float>(engine, parts.gradient, kElements)),
              must(read_all<float>(engine, whole.gradient, kElements)));
  }
  const Parameter small = must(engine.add_parameter({"small", DType::kFloat32, 4}));
  EXPECT_THAT(error_of(engine.accumulate(small.gradient, std::vector<std::byte>(8), 3)),
              HasSubstr("goes beyond"));
}

TEST_F(Beyond, PartsThatAreLeasedInACycleAreReadAheadAndAShareOfThemStays) {
  config.host_budget = Bytes::mib(1);
  Store store = must(Store::create(config));
  constexpr uint64_t kPart = 32 << 10;
  const TensorId id = add_random(store, 64 * kPart, 1);
  const ByteVector expected = random_bytes(64 * kPart, 1);
  uint64_t before = 0;
  for (int round = 0; round < 5; ++round) {
    before = store.stats().disk_read_bytes;
    for (uint64_t at = 0; at < expected.size(); at += kPart) {
      const Range range{id, Access::kRead, at, kPart};
      ASSERT_TRUE(std::ranges::equal(must(store.lease({&range, 1})).as<const uint8_t>(),
                                     std::span(expected).subspan(at, kPart)));
    }
  }
  // The least recently used would all be read again.
  EXPECT_LT(store.stats().disk_read_bytes - before, expected.size() * 3 / 4);
}

TEST_F(Beyond, AnElasticBudgetGivesWayUnderLoadAndGrowsAgain) {
  const uint64_t limit = resident_bytes() + Bytes::gib(2).count();
  config.host_budget = Bytes::mib(8);
  config.host_limit = Bytes(limit);
  Engine engine = must(Engine::create(config));
  const std::vector<TensorId> ids = add_several(engine, 24, 300'000);
  EXPECT_EQ(traffic_of(engine), 0);

  std::atomic<bool> done = false;
  std::thread reader([&] {
    for (size_t i = 0; !done || i < 2 * ids.size(); ++i) {
      const auto lease = engine.lease(ids[i % ids.size()]);
      // A sanitizer's own memory grows as this runs, and may leave no room at all.
      if (absl::IsResourceExhausted(lease.status())) continue;
      EXPECT_EQ(copy_of(*lease), random_bytes(300'000, i % ids.size()));
    }
  });
  // More and more is announced, until the limit cannot be kept.
  absl::Status status;
  for (uint64_t coming = Bytes::mib(1600).count(); status.ok(); coming += Bytes::mib(1).count()) {
    status = engine.release_host_memory(Bytes(coming));
  }
  const uint64_t shrunk = engine.stats().host.budget_bytes;
  done = true;
  reader.join();
  EXPECT_THAT(error_of(status), HasSubstr("set host_limit to"));
  EXPECT_LT(shrunk, Bytes::mib(6).count());
  EXPECT_GT(traffic_of(engine), 0);

  for (int step = 0; step < 40; ++step) must(engine.step({}, {}));
  EXPECT_EQ(engine.stats().host.budget_bytes, Bytes::mib(8).count());
}

TEST_F(Beyond, ADryRunMovesTheBytesOfAStepAndChangesNone) {
  constexpr size_t kElements = 200'000;
  config.log_length = 1;
  const auto train = [&](bool planned) {
    Engine engine = must(Engine::create(config));
    const Parameter parameter = must(engine.add_parameter({"fc", DType::kFloat32, kElements}));
    const std::vector<float> gradient = random_floats(kElements, 1);
    const std::function<absl::Status()> step = [&] {
      SPILLWAY_RETURN_IF_ERROR(read_all<float>(engine, parameter.weights, kElements).status());
      SPILLWAY_RETURN_IF_ERROR(
          engine.accumulate(parameter.gradient, std::as_bytes(std::span(gradient))));
      SPILLWAY_RETURN_IF_ERROR(engine.step({&parameter, 1}, {}).status());
      return engine.clear(parameter.gradient);
    };
    must(step());
    if (planned) {
      const Plan plan = must(engine.plan({&step, 1}));
      EXPECT_TRUE(plan.fits);
      EXPECT_NEAR(plan.disk_written_bytes, 16 * kElements, kElements);
      EXPECT_GE(plan.disk.min_budget.count(), 16 * kElements);

      const std::function<absl::Status()> too_large = [&] {
        return engine.lease(parameter.weights).status();
      };
      EXPECT_THAT(must(engine.plan({&too_large, 1})).problem, HasSubstr("set host_budget to"));
      const std::function<absl::Status()> mistaken = [&] {
        return engine.clear(parameter.weights);
      };
      EXPECT_THAT(error_of(engine.plan({&mistaken, 1})), HasSubstr("is not a gradient"));
    }
    must(step());
    EXPECT_EQ(engine.stats().steps, 2);
    return must(read_all<float>(engine, parameter.weights, kElements));
  };
  EXPECT_EQ(train(true), train(false));
}

}  // namespace
}  // namespace spillway::testing
