// A log of optimizer state saves writes, changes no bit, and gives way when room is short.

#include <sys/resource.h>

#include "checkpoint/durable.h"
#include "tests/engine/checkpoint/checkpoint_fixture.h"

namespace spillway::testing {
namespace {

// Equal bf16 layers, with the passes of a real model.
struct Layers {
  Layers(const Config& config, size_t count, size_t each)
      : engine(must(Engine::create(config))), values(each, 0x3c00), parameters(count) {
    for (Parameter& layer : parameters)
      layer = must(engine.add_parameter({"w", DType::kBFloat16, each}));
  }

  // What the steps move for each parameter, as a mean.
  engine::DiskTraffic train(int steps) {
    const Stats before = engine.stats();
    for (int step = 0; step < steps; ++step) {
      if (has_gradients) must(engine.step(parameters, {}));
      for (const Parameter& layer : parameters) must(engine.clear(layer.gradient));
      for (const Parameter& layer : parameters) (void)must(engine.lease(layer.weights));
      for (size_t i = parameters.size(); i-- > 0;) {
        (void)must(engine.lease(parameters[i].weights));
        must(engine.accumulate(parameters[i].gradient, std::as_bytes(std::span(values))));
      }
      has_gradients = true;
    }
    const Stats after = engine.stats();
    const auto all = static_cast<double>(steps * parameters.size() * values.size());
    return {static_cast<double>(after.disk_read_bytes - before.disk_read_bytes) / all,
            static_cast<double>(after.disk_written_bytes - before.disk_written_bytes) / all};
  }

  Engine engine;
  std::vector<uint16_t> values;
  std::vector<Parameter> parameters;
  bool has_gradients = false;
};

class LogTest : public CheckpointTest {
 protected:
  Config with_log(std::optional<int> length, Bytes budget = Bytes::kib(128)) const {
    Config made = config_of(StateFormat::kExact, budget);
    made.log_length = length;
    return made;
  }

  // Every file of its checkpoint but the manifest, which has the time.
  std::map<std::string, std::string> files_of(SmallRun& run) const {
    must(run.save(path));
    std::map<std::string, std::string> files;
    for (const std::string& name : checkpoint::names_in(path)) {
      if (name != "manifest.json") files[name] = file_text(path / name);
    }
    return files;
  }

  // Does the same to a run with a log and to one without.
  void expect_same(const std::function<void(SmallRun&)>& script) const {
    SmallRun logged(with_log(4), kElements);
    SmallRun plain(with_log(1), kElements);
    script(logged);
    script(plain);
    EXPECT_TRUE(logged.masters() == plain.masters());
    EXPECT_TRUE(files_of(logged) == files_of(plain));
    EXPECT_GT(logged.engine.stats().replayed_elements, 0);
    EXPECT_EQ(plain.engine.stats().logged_elements, 0);
  }
};

TEST_F(LogTest, EveryLengthGivesTheSameCheckpoint) {
  for (const StateFormat state : {StateFormat::kExact, StateFormat::kCompact}) {
    std::map<std::string, std::string> expected;
    for (const int length : {1, 2, 3, 5, 100}) {
      Config own = with_log(length);
      own.state = state;
      SmallRun run(own, kElements);
      for (int step = 0; step < 11; ++step) {
        run.options.lr = 1e-3 * (1 + step);
        run.accumulate();
        if (step == 4) must(run.engine.clear(run.parameters[0].gradient));
        must(run.engine.clip_grad_norm(run.parameters, 50.0 + step));
        must(run.engine.step(run.parameters, run.options));
      }
      const auto files = files_of(run);
      if (length == 1) expected = files;
      EXPECT_TRUE(files == expected) << length;
      EXPECT_EQ(run.engine.stats().log_length, std::min(length, 8));
      EXPECT_EQ(run.engine.stats().log_bytes > 0, length > 1) << "a save leaves the log as it is";
    }
  }
}

TEST_F(LogTest, ItHalvesTheWritesAndAllStepsCostTheSame) {
  constexpr size_t kLayers = 48;
  constexpr size_t kEach = 32 << 10;
  // As many bytes for each parameter as the reference workload has under 192 and 768 MiB.
  for (const auto& [kibibytes, most_written, most_in_all] :
       {std::tuple(1024, 7, 28), {4096, 6, 24}}) {
    for (const bool ahead : {false, true}) {
      Config own = with_log(4, Bytes::kib(kibibytes));
      own.update_ahead = ahead;
      Layers run(own, kLayers, kEach);
      run.train(6);
      // What is worked out ahead moves traffic from one step to the one before, so that is a mean.
      for (int round = 0; round < (ahead ? 1 : 4); ++round) {
        const auto [read, written] = run.train(ahead ? 12 : 1);
        EXPECT_LT(written, most_written) << kibibytes << ", " << ahead;
        EXPECT_LT(read + written, most_in_all) << kibibytes << ", " << ahead;
      }
    }
  }
}

TEST_F(LogTest, SoItDoesForTensorsThatShareChunks) {
  std::array<double, 2> written{};
  for (const int length : {1, 4}) {
    Config own = with_log(length, Bytes::mib(2));
    own.chunk_size = Bytes::kib(16);
    Layers run(own, 800, 1000);
    run.train(6);
    written.at(length / 4) = run.train(4).written_bytes;
  }
  EXPECT_LT(written[1], 0.7 * written[0]);
}

TEST_F(LogTest, StateThatStaysInMemoryHasNone) {
  Layers run(with_log(4, Bytes::mib(2)), 16, 32 << 10);
  run.train(6);
  ASSERT_GT(run.engine.stats().log_bytes, 0);
  must(run.engine.set_budgets({.host = Bytes::mib(9)}));
  run.train(3);
  const auto [read, written] = run.train(2);
  EXPECT_EQ(read + written, 0);
  EXPECT_EQ(run.engine.stats().log_bytes, 0);
  EXPECT_EQ(run.engine.stats().log_length, 1);
}

TEST_F(LogTest, ItTakesOnlyTheSpillSpaceThatIsLeft) {
  SmallRun plain(with_log(1), kElements);
  for (int step = 0; step < 6; ++step) {
    plain.train(1);
    // An update that is under way would hold the old gradients beside the new ones.
    must(plain.engine.synchronize());
  }
  const uint64_t needed = plain.engine.stats().disk.used_bytes;
  // A run that does not wait may take one more step of the spill files' growth.
  const uint64_t roomy = needed + needed / 8;
  for (const auto& [bytes, length] :
       {std::pair(needed, 1), {roomy, 1}, {roomy + 3 * 8 * kElements + 50'000, 4}}) {
    Config own = with_log(6);
    own.disk_budget = Bytes(bytes);
    SmallRun run(own, kElements);
    run.train(6);
    EXPECT_EQ(run.engine.stats().log_length, length);
    EXPECT_LE(run.engine.stats().disk.peak_bytes, bytes);
    EXPECT_TRUE(files_of(run) == files_of(plain));
  }
}

TEST_F(LogTest, ItGivesWayToNewTensorsAndToASmallerDiskBudget) {
  expect_same([](SmallRun& run) {
    run.train(1);
    must(run.engine.set_budgets({.disk = Bytes::kib(1800)}));
    run.train(5);
    const TensorId late = add_random(run.engine, 700'000, 2);
    run.train(3);
    EXPECT_EQ(must(read_all(run.engine, late, 700'000)), random_bytes(700'000, 2));
    run.engine.remove(late);
    must(run.engine.set_budgets({.disk = Bytes::mib(8)}));
    run.train(5);
    must(run.engine.set_budgets({.disk = Bytes::kib(1100)}));
    run.train(3);
    EXPECT_LE(run.engine.stats().disk.used_bytes, 1100 << 10);
  });
}

TEST_F(LogTest, TheMastersOutliveTheirOptimizer) {
  expect_same([](SmallRun& run) {
    run.train(6);
    for (Parameter& each : run.parameters) {
      run.engine.remove(each.state);
      each.state = must(run.engine.add_state(each.weights, kElements));
    }
    run.train(6);
  });
}

TEST_F(LogTest, TwoOptimizersMayShareWeightsOrEachHaveAPart) {
  expect_same([](SmallRun& run) {
    run.train(4);
    const TensorId weights = run.parameters[0].weights;
    const ByteVector values = run.values(DType::kBFloat16, 7);
    std::vector<Parameter> parts;
    for (const uint64_t first : {3, 10'000}) {
      parts.push_back({weights, must(run.engine.add_gradient(weights, 9000)),
                       must(run.engine.add_state(weights, 9000)), first});
      must(run.engine.accumulate(parts.back().gradient,
                                 std::as_bytes(std::span(values).first(18'000))));
    }
    for (int step = 0; step < 9; ++step) {
      must(run.engine.step(parts, {}));
      must(run.engine.step(std::span(run.parameters).subspan(step < 6 ? 1 : 0), {}));
    }
  });
}

TEST_F(LogTest, APartMayStartAnywhereAndEndWithItsWeights) {
  for (const uint64_t first : {1, 1000, 2047, 2048}) {
    expect_same([first](SmallRun& run) {
      const TensorId weights = run.parameters[0].weights;
      const uint64_t count = kElements - first;
      run.parameters[0] = {weights, must(run.engine.add_gradient(weights, count)),
                           must(run.engine.add_state(weights, count)), first};
      for (size_t p = 0; p < run.parameters.size(); ++p) {
        ByteVector values = run.values(SmallRun::kDTypes[p], 5);
        if (p == 0) values.resize(2 * count);
        must(write_all(run.engine, run.parameters[p].gradient, values));
      }
      for (int step = 0; step < 9; ++step) must(run.engine.step(run.parameters, {}));
    });
  }
}

TEST_F(LogTest, TheArraysOfAnUpdateMayChange) {
  expect_same([](SmallRun& run) {
    run.train(4);
    run.options.amsgrad = true;
    run.train(8);
    Parameter wide = run.parameters[0];
    wide.gradient = must(run.engine.add_fp32_gradient(wide.weights, kElements));
    must(write_all(run.engine, wide.gradient, run.values(DType::kFloat32, 3)));
    for (int step = 0; step < 8; ++step) must(run.engine.step({&wide, 1}, {}));
  });
}

TEST_F(LogTest, WeightsThatAreWrittenAtEveryStepGoWithoutOne) {
  SmallRun run(with_log(4), kElements);
  const auto logged_after = [&](int steps, bool writes) {
    const uint64_t before = run.engine.stats().logged_elements;
    for (int step = 0; step < steps; ++step) {
      run.train(1);
      for (size_t p = 0; writes && p < run.parameters.size(); ++p)
        must(write_all(run.engine, run.parameters[p].weights,
                       run.values(SmallRun::kDTypes[p], step)));
    }
    must(run.engine.synchronize());
    return run.engine.stats().logged_elements - before;
  };
  logged_after(4, true);
  EXPECT_EQ(logged_after(4, true), 0);
  EXPECT_GT(logged_after(12, false), 0);
}

TEST_F(LogTest, ADamagedEntryIsAnErrorAndNeverAWeight) {
  const auto faults = std::make_shared<Faults>();
  SmallRun run(faulty_engine(with_log(8), faults), kElements);
  run.train(2);
  run.accumulate();
  must(run.engine.synchronize());
  const uint64_t logged = run.engine.stats().logged_elements;
  faults->lost_write_rate = 1;
  must(run.engine.step(run.parameters, run.options));
  absl::Status status = run.engine.synchronize();
  faults->lost_write_rate = 0;
  EXPECT_GT(run.engine.stats().logged_elements, logged);
  std::vector<float> masters(kElements);
  for (const Parameter& each : run.parameters)
    status.Update(run.engine.read_masters(each.weights, masters));
  EXPECT_THAT(error_of(status), ::testing::HasSubstr("fails its checksum"));
}

TEST_F(LogTest, ARunIsRescuedWithItsEntries) {
  const auto faults = std::make_shared<Faults>();
  SmallRun run(faulty_engine(with_log(4), faults), kElements);
  run.train(6);
  run.accumulate();
  must(run.engine.synchronize());
  faults->hold = true;
  must(run.engine.step(run.parameters, run.options));
  faults->write_error_rate = 1;
  faults->hold = false;
  EXPECT_FALSE(run.engine.synchronize().ok());
  SmallRun plain(with_log(1), kElements);
  plain.train(7);
  {
    // The other drive has room for the spill space and what is in memory, but not for the logs.
    rlimit usual{};
    getrlimit(RLIMIT_FSIZE, &usual);
    const rlimit small{plain.engine.stats().disk.used_bytes + (128 << 10), usual.rlim_max};
    ASSERT_LT(small.rlim_cur, run.engine.stats().disk.used_bytes);
    setrlimit(RLIMIT_FSIZE, &small);
    const absl::Status rescued = run.save(path);
    setrlimit(RLIMIT_FSIZE, &usual);
    must(rescued);
  }
  EXPECT_TRUE(files_of(run) == files_of(plain));
  for (SmallRun* each : {&run, &plain}) each->train(5);
  EXPECT_TRUE(run.masters() == plain.masters());
}

TEST_F(LogTest, APlanHasItsLengthAndItsTraffic) {
  Layers run(with_log(4, Bytes::mib(4)), 48, 32 << 10);
  run.train(1);
  const std::function<absl::Status()> step = [&] { return run.train(1), absl::OkStatus(); };
  const Plan plan = must(run.engine.plan({&step, 1}));
  EXPECT_EQ(plan.log_length, 4);
  EXPECT_THAT(to_string(plan), ::testing::HasSubstr("of a drive that is rated for 600 TB"));
  run.train(5);
  const auto [read, written] = run.train(4);
  constexpr double kParameters = 48 * (32 << 10);
  EXPECT_NEAR(plan.disk_read_bytes / kParameters, read, 0.15 * read);
  EXPECT_NEAR(plan.disk_written_bytes / kParameters, written, 0.25 * written);
}

TEST(LogLength, FollowsTheDriveTheCoresAndTheDtypes) {
  const engine::LogLoad bf16{2, 2, 10, 1};
  EXPECT_EQ(bf16.traffic(4).written_bytes, 6.5);
  EXPECT_EQ(bf16.best_length(7, {7e9, 2e9}, 0), 7);
  EXPECT_EQ(bf16.best_length(7, {2e9, 2e9}, 0), 4);
  EXPECT_EQ(bf16.best_length(3, {7e9, 2e9}, 0), 3);
  EXPECT_EQ(bf16.best_length(7, {7e9, 2e9}, /*pass_seconds=*/1e-8), 1);
  const engine::LogLoad compact_with_resident_weights{2, 2, 3.25, 0};
  EXPECT_EQ(compact_with_resident_weights.best_length(3, {7e9, 2e9}, 0), 1);
}

TEST(SpareCores, AreThoseIdleBetweenTheFirstGradientAndTheLast) {
  engine::SpareCores cores(4);
  cores.note(10, 100);
  cores.note(11, 104);
  cores.end();
  EXPECT_EQ(cores.count(), 0);
  // The long pause before this pass does not count, and nor does working ahead.
  cores.note(50, 104);
  cores.leave_out(1);
  cores.note(51, 107);
  cores.end();
  EXPECT_EQ(cores.count(), 2);
  cores.note(60, 108);
  cores.end();
  EXPECT_EQ(cores.count(), 2) << "one gradient tells nothing";
}

TEST(DriveMeter, TellsReadsFromWritesOnceTheirMixHasVaried) {
  tier::DriveMeter meter;
  double now = 0;
  const auto move = [&](int transfers, int one_write_in) {
    for (int i = 0; i < transfers; ++i) {
      const bool write = i % one_write_in == 0;
      const double began = std::exchange(now, now + (write ? 1e6 / 2e9 : 1e6 / 7e9));
      meter.note(write, 1'000'000, began, now, /*others=*/8);
    }
    now += 1;
  };
  EXPECT_FALSE(meter.rates().known());
  move(6400, 4);
  EXPECT_NEAR(meter.rates().read_bytes_per_second / meter.rates().written_bytes_per_second, 1,
              0.01);
  move(640, 1);
  EXPECT_NEAR(meter.rates().read_bytes_per_second, 7e9, 0.5e9);
  EXPECT_NEAR(meter.rates().written_bytes_per_second, 2e9, 0.1e9);
}

}  // namespace
}  // namespace spillway::testing
