// A drive that fails or lies gives an error or the right bytes, and never a hang.

#include <future>

#include "tests/engine/fixture.h"
#include "tests/io/sandbox.h"
#include "tests/support/file_calls.h"

namespace spillway::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr size_t kBytes = 64 << 10;

class FaultsTest : public ::testing::Test {
 protected:
  // How many tensors read back right. The rest must give an error that matches.
  template <typename Matcher>
  size_t count_intact(const std::vector<TensorId>& ids, const Matcher& expected_error) {
    size_t intact = 0;
    for (size_t i = 0; i < ids.size(); ++i) {
      const auto lease = engine.lease(ids[i]);
      if (lease.ok()) {
        EXPECT_EQ(copy_of(*lease), random_bytes(kBytes, i));
        ++intact;
      } else {
        EXPECT_THAT(error_of(lease), AllOf(HasSubstr("t" + std::to_string(i)), expected_error));
      }
    }
    return intact;
  }

  Parameter add_with_gradient(const std::string& name, size_t elements) {
    const Parameter parameter = must(engine.add_parameter({name, DType::kFloat32, elements}));
    const std::vector<float> ones(elements, 1);
    must(engine.accumulate(parameter.gradient, std::as_bytes(std::span(ones))));
    return parameter;
  }

  const ScratchDir dir;
  const std::shared_ptr<Faults> faults = std::make_shared<Faults>();
  Engine engine = faulty_engine(config_in(dir, Bytes::kib(256)), faults);
};

TEST_F(FaultsTest, AFlippedBitFailsItsChecksumAndTheBytesAreStillThereLater) {
  const auto ids = add_several(engine, 20, kBytes);
  faults->corrupt_read_rate = 1;
  EXPECT_LE(count_intact(ids, AllOf(HasSubstr("DATA_LOSS"), HasSubstr(dir.path().string()))), 4);
  faults->corrupt_read_rate = 0;
  EXPECT_EQ(count_intact(ids, HasSubstr("no error is expected")), 20);
}

TEST_F(FaultsTest, AWriteThatNeverReachedTheDriveIsCaught) {
  faults->lost_write_rate = 0.05;
  EXPECT_LT(count_intact(add_several(engine, 20, kBytes), HasSubstr("checksum")), 20);
}

TEST_F(FaultsTest, SoIsOneThatLandedOnAnotherTensor) {
  faults->misdirected_write_rate = 0.05;
  EXPECT_LT(count_intact(add_several(engine, 20, kBytes), HasSubstr("checksum")), 20);
}

TEST_F(FaultsTest, AFailedReadIsReported) {
  const auto ids = add_several(engine, 20, kBytes);
  faults->read_error_rate = 1;
  EXPECT_LE(count_intact(ids, HasSubstr("Input/output error")), 4);
}

TEST_F(FaultsTest, RareFaultsAreRetriedAway) {
  faults->read_error_rate = faults->write_error_rate = faults->corrupt_read_rate = 0.002;
  const auto ids = add_several(engine, 40, kBytes);
  for (int round = 0; round < 3; ++round) EXPECT_EQ(count_intact(ids, HasSubstr("no error")), 40);
}

TEST_F(FaultsTest, OptimizerStateIsCheckedBeforeItIsUsedAndReadAgainIfWrong) {
  const Parameter parameter = add_with_gradient("fc.weight", 200'000);
  const AdamOptions steady{.lr = 0.5, .eps = 0, .weight_decay = 0};
  faults->corrupt_read_rate = 0.005;
  for (int step = 0; step < 6; ++step) must(engine.step({&parameter, 1}, steady));
  const std::vector<float> weights = must(read_all<float>(engine, parameter.weights, 200'000));
  EXPECT_NEAR(weights[0], -3, 1e-4);
  EXPECT_EQ(std::ranges::count(weights, weights[0]), weights.size());

  std::vector<TensorId> state;
  state.reserve(20);
  for (int i = 0; i < 20; ++i)
    state.push_back(add_random(engine, kBytes, i, Role::kOptimizerState));
  faults->corrupt_read_rate = 1;
  EXPECT_LE(count_intact(state, HasSubstr("checksum")), 4);
  faults->corrupt_read_rate = 0;
  EXPECT_EQ(count_intact(state, HasSubstr("no error")), 20);
}

TEST_F(FaultsTest, WhenWritesFailTheCallerIsToldAndWhatWasInMemoryStays) {
  const auto ids = add_several(engine, 3, kBytes);
  faults->write_error_rate = 1;
  const TensorId more = must(engine.add({"more", DType::kByte, 10 * kBytes}));
  EXPECT_THAT(error_of(write_all(engine, more, random_bytes(10 * kBytes, 9))),
              HasSubstr("cannot spill to " + dir.path().string()));
  engine.remove(more);
  EXPECT_EQ(count_intact(ids, HasSubstr("no error")), 3);
}

TEST_F(FaultsTest, AnErrorInTheBackgroundComesFromTheNextCall) {
  const Parameter parameter = add_with_gradient("fc.weight", 200'000);
  faults->read_error_rate = 1;
  EXPECT_TRUE(must(engine.step({&parameter, 1}, {})));
  const auto named = AllOf(HasSubstr("update of fc.weight"), HasSubstr("Input/output error"));
  EXPECT_THAT(error_of(read_all<float>(engine, parameter.weights, 200'000)), named);
  faults->read_error_rate = 0;
  EXPECT_THAT(error_of(engine.synchronize()), named);
  EXPECT_THAT(error_of(engine.step({&parameter, 1}, {})), named);
}

TEST_F(FaultsTest, TheFirstSkippedStepIsAnnouncedWithItsTensor) {
  Engine alone = must(Engine::create(config_in(dir, Bytes::mib(1))));
  const Parameter parameter = must(alone.add_parameter({"head", DType::kFloat32, 1}));
  must(write_all(alone, parameter.gradient, std::vector{NAN}));
  const auto step = [&] { EXPECT_FALSE(must(alone.step({&parameter, 1}, {}))); };
  EXPECT_THAT(notices_of(step),
              ::testing::HasSubstr("step 1 is skipped, because the gradient of head"));
  EXPECT_EQ(notices_of(step), "");
}

TEST_F(FaultsTest, AGradientThatWasOnlyPartlySummedIsNotUsed) {
  const Parameter parameter = add_with_gradient("fc.weight", 200'000);
  faults->read_error_rate = 1;
  const std::vector<float> ones(200'000, 1);
  EXPECT_FALSE(engine.accumulate(parameter.gradient, std::as_bytes(std::span(ones))).ok());
  faults->read_error_rate = 0;
  EXPECT_THAT(error_of(engine.step({&parameter, 1}, {})), HasSubstr("fc.weight.grad"));
  must(engine.clear(parameter.gradient));
  EXPECT_TRUE(must(engine.step({&parameter, 1}, {})));
}

TEST_F(FaultsTest, StepReturnsBeforeTheUpdateAndAReaderWaitsForIt) {
  const Parameter parameter = add_with_gradient("fc.weight", 200'000);
  faults->hold = true;
  EXPECT_TRUE(must(engine.step({&parameter, 1}, {.lr = 0.5, .eps = 0, .weight_decay = 0})));
  auto reader = std::async(std::launch::async, [&] {
    return must(read_all<float>(engine, parameter.weights, 200'000));
  });
  EXPECT_EQ(reader.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  faults->hold = false;
  EXPECT_THAT(reader.get(), ::testing::Each(::testing::FloatNear(-0.5F, 1e-6F)));
}

TEST_F(FaultsTest, APrefetchThatWaitsForASlowDriveIsNoReadOnDemand) {
  const auto share_on_demand = [&](Bytes prefetch_depth) {
    Config config = config_in(dir, Bytes::mib(1));
    config.queue_depth = 2;
    config.thresholds.prefetch_depth = prefetch_depth;
    engine = faulty_engine(config, faults);
    const auto ids = add_several(engine, 64, 32 << 10);
    const auto cycles = [&] {
      for (size_t i = 0; i < 3 * ids.size(); ++i) (void)must(engine.lease(ids[i % ids.size()]));
      return engine.stats();
    };
    const Stats before = cycles();
    const Stats after = cycles();
    return static_cast<double>(after.demand_read_bytes - before.demand_read_bytes) /
           static_cast<double>(after.disk_read_bytes - before.disk_read_bytes);
  };
  EXPECT_LT(share_on_demand(Bytes::kib(128)), 0.1);
  EXPECT_EQ(share_on_demand(Bytes(0)), 1);
}

TEST_F(FaultsTest, AStalledDriveIsAnErrorUntilItAnswersAgain) {
  Config config = config_in(dir, Bytes::kib(256));
  config.io_timeout = std::chrono::seconds(2);
  config.thresholds.host = {1, 1};  // so that no write is under way when it stalls
  engine = faulty_engine(config, faults);
  const auto ids = add_several(engine, 20, kBytes);
  ASSERT_EQ(count_intact(ids, HasSubstr("no error")), 20);
  faults->hold = true;
  EXPECT_LE(count_intact(ids, AllOf(HasSubstr("DEADLINE_EXCEEDED"), HasSubstr(dir.path().string()),
                                    HasSubstr("io_timeout"))),
            4);
  faults->hold = false;
  while (count_intact(ids, HasSubstr("DEADLINE_EXCEEDED")) < 20 && !HasFailure()) continue;
}

TEST_F(FaultsTest, AnEngineEndsWithAnUpdateAndItsRequestsInFlight) {
  for (const bool stalls : {false, true}) {
    Config config = config_in(dir, Bytes::kib(256));
    if (stalls) config.io_timeout = std::chrono::seconds(1);
    engine = faulty_engine(config, faults);
    const Parameter parameter = add_with_gradient("fc.weight", 200'000);
    faults->hold = stalls;
    must(engine.step({&parameter, 1}, {}));
    engine.prefetch(parameter.gradient);
    ASSERT_TRUE(eventually([&] { return faults->held == stalls; }));
    engine = must(Engine::create(config));
    // The queue, and the memory that its requests name, last until those have ended.
    EXPECT_EQ(faults.use_count(), stalls ? 2 : 1);
    faults->hold = false;
    ASSERT_TRUE(eventually([&] { return faults.use_count() == 1; }));
  }
}

TEST_F(FaultsTest, WaitsAreChargedToTheirTierAndTensor) {
  const auto ids = add_several(engine, 20, kBytes);
  const Stats before = engine.stats();
  for (const TensorId id : ids) (void)must(engine.lease(id));
  const Parameter parameter = add_with_gradient("fc.weight", 200'000);
  // On a busy machine an update can end before its reader has asked.
  ASSERT_TRUE(eventually([&] {
    must(engine.step({&parameter, 1}, {}));
    must(read_all<float>(engine, parameter.weights, 1));
    return engine.stats().stalls.update_seconds > 0;
  }));

  const Stats stats = engine.stats();
  EXPECT_GT(stats.stalls.disk_seconds, before.stalls.disk_seconds);
  EXPECT_GT(stats.stalls.host_seconds, 0);
  uint64_t count = 0;
  for (const auto& [name, stalls] : stats.stalls_by_tensor) {
    count += stalls.count;
    EXPECT_EQ(stalls.update_seconds > 0, name == "fc.weight") << name;
  }
  EXPECT_EQ(count, stats.stalls.count);
}

TEST_F(FaultsTest, SpilledTensorsCanBeReadWhileTheSpillFileGrows) {
  const std::vector<TensorId> ids = add_several(engine, 40, kBytes);
  int calls_seen = 0;
  FileCalls calls;
  calls.before = [&](std::string_view call) {
    if (call != "fallocate" || calls_seen++ > 0) return 0;
    auto bytes = std::async(std::launch::async, [&] { return read_all(engine, ids[0], kBytes); });
    EXPECT_EQ(must(bytes.get()), random_bytes(kBytes, 0));
    return 0;
  };
  add_random(engine, 400 * kBytes, 99);
  EXPECT_GT(calls_seen, 0);
}

}  // namespace
}  // namespace spillway::testing
