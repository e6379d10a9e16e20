// Budgets and placement change during a run, and results do not.

#include <sys/mman.h>

#include <future>

#include "engine/plan/forecast.h"
#include "engine/schedule/depth_tuner.h"
#include "tests/engine/checkpoint/checkpoint_fixture.h"

namespace spillway::testing {
namespace {

using ::testing::HasSubstr;

class TuningTest : public CheckpointTest {
 protected:
  static constexpr size_t kTensorBytes = 64 << 10;

  uint64_t bytes_read_in_a_pass(const std::vector<TensorId>& ids) {
    const uint64_t before = engine.stats().disk_read_bytes;
    for (size_t i = 0; i < ids.size(); ++i) {
      EXPECT_TRUE(copy_of(must(engine.lease(ids[i]))) == random_bytes(kTensorBytes, i));
    }
    return engine.stats().disk_read_bytes - before;
  }

  Engine engine = must(Engine::create(config_in(dir, Bytes::mib(1))));
};

TEST_F(TuningTest, ChangesFromAnotherThreadLeaveEveryBitAsItWas) {
  SmallRun steady(config, kElements);
  SmallRun tuned(config, kElements);
  std::atomic<int> changes = 0;
  std::atomic<bool> done = false;
  auto tuner = std::async(std::launch::async, [&] {
    for (std::mt19937 random(1); !done; ++changes) {
      const Bytes budget = Bytes::kib(128 + 4 * (random() % 300));
      must(tuned.engine.set_budgets({.host = budget, .disk = Bytes::mib(4 + random() % 4)}));
      EXPECT_LE(tuned.engine.stats().host.used_bytes, budget.count());
      must(tuned.engine.set_thresholds(
          {.host = {0.5, 0.9}, .prefetch_depth = Bytes::kib(random() % 99)}));
      must(tuned.engine.set_lowest_tier(tuned.frozen, random() % 2 ? Tier::kHost : Tier::kDisk));
    }
  });
  while ((tuned.step < 8 || changes < 20) &&
         tuner.wait_for(std::chrono::seconds(0)) == std::future_status::timeout) {
    tuned.train(1);
  }
  done = true;
  tuner.get();
  steady.train(tuned.step);
  EXPECT_TRUE(tuned.masters() == steady.masters());
}

TEST_F(TuningTest, ALargerBudgetEndsTheReadsAndASmallerOneGivesThePagesBack) {
  const auto ids = add_several(engine, 40, kTensorBytes);
  EXPECT_GT(bytes_read_in_a_pass(ids), 0);
  must(engine.set_budgets({.host = Bytes::mib(3)}));
  bytes_read_in_a_pass(ids);
  EXPECT_EQ(bytes_read_in_a_pass(ids), 0);
  EXPECT_EQ(engine.prefetch_depth(), Bytes::kib(384));

  const std::byte* const held = must(engine.lease(ids[0])).bytes().data();
  const auto resident_around = [&] {
    // The arena is aligned to 2 MiB.
    auto* const page = const_cast<std::byte*>(held - reinterpret_cast<uintptr_t>(held) % (2 << 20));
    std::vector<unsigned char> pages(256);
    EXPECT_EQ(mincore(page, 1 << 20, pages.data()), 0);
    return std::ranges::count(pages, 1) * 4096;
  };
  EXPECT_GT(resident_around(), 256 << 10);
  must(engine.set_budgets({.host = Bytes::kib(256)}));
  EXPECT_LE(resident_around(), 256 << 10);
  EXPECT_GT(bytes_read_in_a_pass(ids), 0);
  EXPECT_EQ(engine.stats().host.budget_bytes, 256 << 10);
  EXPECT_EQ(engine.config().host_budget, Bytes::kib(256));
}

TEST_F(TuningTest, ADefaultBudgetCanBeLoweredToo) {
  engine = must(Engine::create({.spill_dirs = {dir.path()}, .chunk_size = Bytes::kib(16)}));
  const auto ids = add_several(engine, 40, kTensorBytes);
  EXPECT_EQ(bytes_read_in_a_pass(ids), 0);
  must(engine.set_budgets({.host = Bytes::mib(1)}));
  EXPECT_GT(bytes_read_in_a_pass(ids), 0);
  EXPECT_EQ(engine.stats().host.budget_bytes, 1 << 20);
  must(engine.set_budgets({.host = Bytes::mib(8)}));
  bytes_read_in_a_pass(ids);
  EXPECT_EQ(bytes_read_in_a_pass(ids), 0);
}

TEST_F(TuningTest, ABudgetThatCannotWorkIsRefusedAndAllStayAsTheyWere) {
  const auto ids = add_several(engine, 8, kTensorBytes);
  bytes_read_in_a_pass(ids);
  const auto expect_refused = [&](const Budgets& budgets) {
    const std::string message = error_of(engine.set_budgets(budgets));
    EXPECT_EQ(engine.stats().host.budget_bytes, 1 << 20);
    EXPECT_EQ(engine.stats().disk.budget_bytes, 0);
    EXPECT_EQ(engine.config().device_budget, std::nullopt);
    return message;
  };
  const Bytes host = suggested(
      "host_budget",
      expect_refused({.device = Bytes::gib(1), .host = Bytes::kib(100), .disk = Bytes::mib(9)}));
  const Bytes disk =
      suggested("disk_budget", expect_refused({.host = host, .disk = Bytes::kib(8)}));
  EXPECT_THAT(expect_refused({.host = Bytes(uint64_t{1} << 60)}), HasSubstr("lower host_budget"));
  must(engine.set_budgets({.host = host, .disk = disk}));
  EXPECT_GT(bytes_read_in_a_pass(ids), 0);
  EXPECT_THAT(error_of(engine.set_budgets({.disk = Bytes::kib(8)})), HasSubstr("set disk_budget"));
}

TEST_F(TuningTest, ALowerDiskBudgetGivesUnusedSpaceBack) {
  const auto ids = add_several(engine, 20, kTensorBytes);
  const TensorId unused = must(engine.add({"unused", DType::kByte, 4 << 20}));
  must(engine.reserve());
  engine.remove(unused);
  must(engine.set_budgets({.disk = Bytes::mib(2)}));
  EXPECT_EQ(engine.stats().disk.used_bytes, 2 << 20);
  EXPECT_GT(engine.stats().disk.peak_bytes, 5 << 20);
  bytes_read_in_a_pass(ids);
}

TEST_F(TuningTest, ATensorThatIsKeptOnTheHostIsNeverRead) {
  const auto ids = add_several(engine, 40, kTensorBytes);
  const TensorId kept = add_random(engine, 3 * kTensorBytes, 99, Role::kActivation);
  const auto reads_of_kept = [&] {
    for (const TensorId id : ids) (void)must(engine.lease(id));
    EXPECT_TRUE(copy_of(must(engine.lease(kept))) == random_bytes(3 * kTensorBytes, 99));
    return engine.stats().disk.traffic_by_role.activation.bytes_out;
  };
  must(engine.set_thresholds({.host = {0.1, 0.1}, .min_spill_size = Bytes(0)}));
  must(engine.set_lowest_tier(kept, Tier::kHost));
  const uint64_t before = engine.stats().disk.traffic_by_role.activation.bytes_out;
  EXPECT_EQ(reads_of_kept(), before);
  EXPECT_EQ(reads_of_kept(), before);
  must(engine.set_lowest_tier(kept, Tier::kDisk));
  EXPECT_GT(reads_of_kept(), before);
}

TEST_F(TuningTest, OneThatCannotBeKeptIsRefusedAndOneThatIsRemovedFreesItsRoom) {
  const TensorId giant = must(engine.add({"giant", DType::kByte, 2 << 20}));
  EXPECT_THAT(error_of(engine.set_lowest_tier(giant, Tier::kHost)),
              ::testing::AllOf(HasSubstr("cannot keep giant"), HasSubstr("set host_budget")));
  EXPECT_THAT(error_of(engine.set_lowest_tier(giant, Tier::kDevice)), HasSubstr("use_device"));
  const Parameter parameter = must(engine.add_parameter({"w", DType::kFloat32, 9}));
  EXPECT_THAT(error_of(engine.set_lowest_tier(parameter.gradient, Tier::kHost)),
              HasSubstr("lowest_tier.gradient"));
  for (int round = 0; round < 3; ++round) {
    const TensorId most = must(engine.add({"most", DType::kByte, 800 << 10}));
    must(engine.set_lowest_tier(most, Tier::kHost));
    engine.remove(most);
  }
}

TEST_F(TuningTest, StatisticsGoByTierAndRole) {
  const auto ids = add_several(engine, 40, kTensorBytes);
  must(engine.set_thresholds({.min_spill_size = Bytes(0), .prefetch_depth = Bytes(0)}));
  const TensorId state = add_random(engine, kTensorBytes, 40, Role::kOptimizerState);
  const Stats before = engine.stats();
  bytes_read_in_a_pass(ids);
  const Stats after = engine.stats();
  const auto hits = [&](TierStats Stats::* tier) {
    return (after.*tier).traffic_by_role.parameter.hits -
           (before.*tier).traffic_by_role.parameter.hits;
  };
  EXPECT_EQ(hits(&Stats::host) + hits(&Stats::disk), 40 * kTensorBytes / after.chunk_bytes);
  EXPECT_EQ(hits(&Stats::disk) * after.chunk_bytes, after.disk_read_bytes - before.disk_read_bytes);
  EXPECT_EQ(after.disk.traffic_by_role.parameter.bytes_out, after.disk_read_bytes);
  EXPECT_EQ(after.host.traffic_by_role.parameter.bytes_in, after.disk_read_bytes);
  EXPECT_EQ(after.stalls_by_role.parameter.disk_seconds, after.stalls.disk_seconds);
  EXPECT_GT(after.stalls.disk_seconds, 0);
  EXPECT_EQ(after.stalls_by_role.activation.count, 0);
  engine.remove(state);
}

// The factor in each of 400 steps, where a step waits for `waited_share(factor, step)` of its time.
std::vector<double> factors_under(const std::function<double(double, int)>& waited_share) {
  engine::DepthTuner tuner;
  std::vector<double> factors;
  double waited = 0;
  for (int step = 1; step <= 400; ++step) {
    tuner.end_step(step, waited += waited_share(factors.emplace_back(tuner.factor()), step));
  }
  return factors;
}

TEST(DepthTuner, GoesDeeperOnlyForAsLongAsThatShortensTheWaits) {
  const auto helps = factors_under([](double factor, int /*step*/) { return (2 - factor) / 4; });
  EXPECT_GT(std::ranges::count(helps, 2), 340);
  EXPECT_EQ(std::ranges::max(helps), 2);
  const auto busy_drive = factors_under([](double /*factor*/, int /*step*/) { return 0.3; });
  EXPECT_GT(std::ranges::count(busy_drive, 1), 360);
  const auto no_waits = factors_under([](double /*factor*/, int /*step*/) { return 0.0; });
  EXPECT_EQ(std::ranges::count(no_waits, 1), 400);
  const auto passing =
      factors_under([](double factor, int step) { return step < 100 ? (2 - factor) / 4 : 0; });
  EXPECT_EQ(passing.back(), 1);
}

TEST_F(TuningTest, ThePrefetchDepthAdaptsUnlessItIsSet) {
  const auto components = must(engine::Components::create(engine.config(), nullptr));
  engine = Engine(components);
  for (double waited = 0; engine.prefetch_depth() == Bytes::kib(128);) {
    components->schedule.adapt_depth(++waited);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  EXPECT_EQ(engine.stats().prefetch_depth_bytes, 192 << 10);
  must(engine.set_thresholds({.prefetch_depth = Bytes::kib(8)}));
  EXPECT_EQ(engine.prefetch_depth(), Bytes::kib(8));
}

TEST_F(TuningTest, AForecastHasTheEnginesOwnDiskSpaceAndNearlyItsTraffic) {
  constexpr size_t kLayers = 48;
  constexpr size_t kEach = 32 << 10;
  const std::vector<uint16_t> values(kEach, 0x3c00);
  for (const auto& [mebibytes, state, passes] : {std::tuple(4, StateFormat::kExact, 1),
                                                 {12, StateFormat::kExact, 1},
                                                 {2, StateFormat::kCompact, 3}}) {
    Config sized = config_of(state, Bytes::mib(mebibytes));
    sized.log_length = 1;
    const engine::Forecast forecast = engine::forecast(
        must(Settings::resolve(sized)), {{{DType::kBFloat16, kEach, kLayers}}, uint64_t(passes)});
    engine = must(Engine::create(sized));
    std::vector<Parameter> layers(kLayers);
    for (Parameter& layer : layers)
      layer = must(engine.add_parameter({"w", DType::kBFloat16, kEach}));
    must(engine.reserve());
    const auto expect_near = [&](uint64_t predicted, uint64_t actual, double share) {
      EXPECT_NEAR(predicted, actual, static_cast<double>(actual) * share)
          << sized.host_budget->count();
    };
    EXPECT_GE(forecast.spill_bytes, engine.stats().disk.used_bytes);
    expect_near(forecast.spill_bytes, engine.stats().disk.used_bytes, 0.02);

    const std::function<absl::Status()> step = [&, count = passes] {
      for (const Parameter& layer : layers) must(engine.clear(layer.gradient));
      for (int pass = 0; pass < count; ++pass) {
        for (const Parameter& layer : layers) (void)must(engine.lease(layer.weights));
        for (size_t i = kLayers; i-- > 0;) {
          (void)must(engine.lease(layers[i].weights));
          must(engine.accumulate(layers[i].gradient, std::as_bytes(std::span(values))));
        }
      }
      return engine.step(layers, {}).status();
    };
    const auto moved_after = [&](int steps) {
      for (int i = 0; i < steps; ++i) must(step());
      must(engine.synchronize());
      return engine.stats().disk_read_bytes + engine.stats().disk_written_bytes;
    };
    const uint64_t before = moved_after(3);
    expect_near(forecast.read_bytes + forecast.written_bytes, (moved_after(2) - before) / 2, 0.2);
  }
}

}  // namespace
}  // namespace spillway::testing
