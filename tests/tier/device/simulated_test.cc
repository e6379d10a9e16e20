// What only a simulated card can show: a card that fills up, and one that fails at any moment.

#include "tests/engine/fixture.h"
#include "tests/tier/device/simulated_device.h"
#include "tests/tier/device/workbench.h"

namespace spillway::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr size_t kBytes = 64 << 10;
constexpr uint64_t kCard = 128 * kBytes;

class SimulatedCard : public ::testing::Test {
 protected:
  ~SimulatedCard() override {
    engine.reset();
    EXPECT_EQ(simulated_gpu()->take_violations(), "");
    replace_simulated_gpu({});
  }

  // Layers of mixed sizes, kBytes on average.
  void start(size_t count, const GpuModel& model = {.memory_bytes = kCard}) {
    engine.reset();
    replace_simulated_gpu(model);
    gpu = simulated_gpu();
    stream = {gpu->create_stream()};
    values = gpu->allocate(2 * kBytes);
    std::fill_n(gpu->view(values, 2 * kBytes), 2 * kBytes, std::byte{0});
    engine.emplace(must(Engine::create(config)));
    must(engine->use_device());
    layers.resize(count);
    for (size_t i = 0; i < count; ++i) {
      layers[i] =
          must(engine->add_parameter({"fc" + std::to_string(i), DType::kFloat32, bytes_of(i) / 4}));
    }
  }
  static size_t bytes_of(size_t layer) { return kBytes / 2 * (1 + layer % 3); }

  absl::Status step() {
    for (const Parameter& layer : layers) {
      SPILLWAY_RETURN_IF_ERROR(engine->lease(layer.weights, Access::kRead, stream).status());
    }
    for (size_t i = layers.size(); i-- > 0;) {
      SPILLWAY_RETURN_IF_ERROR(engine->lease(layers[i].weights, Access::kRead, stream).status());
      SPILLWAY_RETURN_IF_ERROR(
          engine->accumulate(layers[i].gradient, {values, bytes_of(i)}, stream));
    }
    SPILLWAY_RETURN_IF_ERROR(engine->step(layers, {}).status());
    for (const Parameter& layer : layers) SPILLWAY_RETURN_IF_ERROR(engine->clear(layer.gradient));
    return absl::OkStatus();
  }
  uint64_t used_bytes() const { return kCard - gpu->memory().free_bytes; }

  const ScratchDir dir;
  Config config = config_in(dir, Bytes::mib(8));
  std::shared_ptr<SimulatedGpu> gpu;
  DeviceStream stream;
  std::byte* values = nullptr;
  std::optional<Engine> engine;
  std::vector<Parameter> layers;
};

TEST_F(SimulatedCard, WithoutABudgetItTakesWhatTheLimitLeavesAfterOthers) {
  config.device_limit = Bytes(kCard / 2);
  start(90);
  gpu->allocate(20 * kBytes);
  for (int i = 0; i < 3; ++i) must(step());
  EXPECT_LE(engine->stats().device.peak_bytes + 22 * kBytes, kCard / 2);
  EXPECT_GT(used_bytes(), kCard / 2 * 9 / 10);
}

TEST_F(SimulatedCard, ItGivesWayWhenOthersRunShortAndThenTakesWhatIsLeft) {
  start(120);
  for (int i = 0; i < 2; ++i) must(step());
  ASSERT_EQ(gpu->allocate(100 * kBytes), nullptr);
  engine->release_device_memory();
  EXPECT_LE(engine->stats().device.used_bytes, kCard / 64);
  std::byte* const activations = gpu->allocate(100 * kBytes);
  ASSERT_NE(activations, nullptr);
  for (int i = 0; i < 2; ++i) must(step());
  EXPECT_GT(engine->stats().device.used_bytes, 16 * kBytes);

  gpu->free(activations);
  for (int i = 0; i < 3; ++i) must(step());
  EXPECT_GT(engine->stats().device.used_bytes, 100 * kBytes);
}

TEST_F(SimulatedCard, ToldWhatIsComingItFreesNothingUnlessTheCardIsShortAndThenAboutThat) {
  start(120);
  for (int i = 0; i < 2; ++i) must(step());
  EXPECT_EQ(engine->release_device_memory(Bytes(kBytes)), Bytes());
  const uint64_t coming = gpu->memory().free_bytes + 20 * kBytes;
  const uint64_t freed = engine->release_device_memory(Bytes(coming)).count();
  // The margin and a slab are each 1/32 of the card.
  EXPECT_THAT(freed, AllOf(::testing::Ge(20 * kBytes), ::testing::Le(20 * kBytes + kCard / 16)));
  EXPECT_NE(gpu->allocate(coming), nullptr);
}

TEST_F(SimulatedCard, OthersThatComeAndGoStopCostingFrees) {
  start(120);
  const auto freed_in = [&](int steps, int period) {
    const uint64_t before = gpu->counts().freed_bytes;
    uint64_t others = 0;
    for (int i = 0; i < steps; ++i) {
      if (i % period == 0) {
        engine->release_device_memory(Bytes(40 * kBytes));
        gpu->free(gpu->allocate(40 * kBytes));
        others += 40 * kBytes;
      }
      must(step());
    }
    return gpu->counts().freed_bytes - before - others;
  };
  freed_in(2, 1);
  EXPECT_EQ(freed_in(3, 1), 0);
  EXPECT_GT(freed_in(12, 4), 0);
  EXPECT_EQ(freed_in(8, 4), 0);
}

TEST_F(SimulatedCard, CopiesQueueUpBothWaysSoThatTheLinkNeverWaitsForAThread) {
  config.host_budget = Bytes::mib(64);
  config.chunk_size = Bytes::kib(64);
  config.threads = 8;
  start(0, {.link_bytes_per_second = 2e7, .jitter = {}});
  const uint64_t bytes = 64 * kBytes;
  const Parameter layer = must(engine->add_parameter({"w", DType::kFloat32, bytes / 4}));
  const Lease weights = must(engine->lease(layer.weights, Access::kRead, stream));
  must(engine->accumulate(layer.gradient, weights.bytes(), stream));
  must(engine->synchronize());
  EXPECT_GE(gpu->counts().up.most_queued, 16);
  EXPECT_GE(gpu->counts().down.most_queued, 8);
}

TEST_F(SimulatedCard, OnALargeCardThatIsNearlyFullItStillGivesWay) {
  start(30, {.memory_bytes = Bytes::gib(8).count(), .poison = false});
  gpu->allocate(gpu->memory().free_bytes - 16 * kBytes);
  for (int i = 0; i < 2; ++i) must(step());
  engine->release_device_memory();
  EXPECT_GE(gpu->memory().free_bytes, 14 * kBytes);
}

TEST_F(SimulatedCard, ALoopWithoutStepsComesToUseTheCardToo) {
  start(60);
  const auto pass = [&] {
    for (const Parameter& layer : layers)
      (void)must(engine->lease(layer.weights, Access::kRead, stream));
    return engine->stats().uploaded_bytes;
  };
  for (int i = 0; i < 4; ++i) pass();
  const uint64_t before = pass();
  EXPECT_EQ(pass(), before);
}

TEST_F(SimulatedCard, AFullCardIsARefusalThatSaysWhoHoldsWhat) {
  for (const bool fixed : {false, true}) {
    if (fixed) config.device_budget = Bytes(kCard);
    start(3);
    std::byte* const rest = gpu->allocate(gpu->memory().free_bytes - kBytes);
    EXPECT_THAT(error_of(step()),
                AllOf(HasSubstr("fc2 needs 96 KiB"), HasSubstr("device budget is"),
                      HasSubstr("the card has 8 MiB and others use")));
    gpu->free(rest);
    must(step());
  }
  config.device_budget.reset();
  config.device_limit = Bytes(3 * kBytes);
  start(3);
  EXPECT_THAT(error_of(step()), HasSubstr("set device_limit to 224 KiB or more"));
}

TEST_F(SimulatedCard, NoStepFreesDeviceMemoryOnceItRuns) {
  for (const uint64_t tensors : {0, 2, 5, 20, 100}) {
    if (tensors > 0) config.device_budget = Bytes(tensors * kBytes);
    start(40);
    for (int i = 0; i < 2; ++i) must(step());
    const uint64_t freed_bytes = gpu->counts().freed_bytes;
    for (int i = 0; i < 3; ++i) must(step());
    EXPECT_EQ(gpu->counts().freed_bytes, freed_bytes)
        << "freeing synchronises a real device; budget " << tensors;
  }
}

TEST_F(SimulatedCard, AFaultAtAnyMomentReachesTheCallerByNameAndHangsNobody) {
  config.host_budget = Bytes::kib(512);
  config.chunk_size = Bytes::kib(16);
  config.device_budget = Bytes(4 * kBytes);
  for (uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(::testing::Message() << "seed " << seed);
    start(6, {.seed = seed});
    gpu->fail_after(static_cast<int64_t>(seed * 11));
    absl::Status status;
    for (int i = 0; i < 20 && status.ok(); ++i) status = step();
    const auto named = AllOf(HasSubstr("as seen at fc"), HasSubstr("an injected fault"),
                             HasSubstr("the device budget is 256 KiB"));
    EXPECT_THAT(error_of(status), named);
    EXPECT_THAT(error_of(engine->synchronize()), named);
  }
}

TEST_F(SimulatedCard, AReadThatFailsOnTheWayUpIsReportedAndCanBeTriedAgain) {
  Workbench bench;
  const auto faults = std::make_shared<Faults>();
  config.host_budget = Bytes::kib(256);
  config.device_budget = Bytes(6 * kBytes);
  Engine faulty = faulty_engine(config, faults);
  must(faulty.use_device());
  const auto ids = add_several(faulty, 20, kBytes);
  for (const double rate : {0.0, 0.0, 1.0, 0.0}) {
    must(faulty.synchronize());
    faults->corrupt_read_rate = rate;
    size_t intact = 0;
    for (size_t i = 0; i < ids.size(); ++i) {
      const auto lease = faulty.lease(ids[i], Access::kRead, bench.stream());
      if (lease.ok()) {
        EXPECT_EQ(bench.finished(bench.read(bench.stream(), lease->bytes())),
                  random_bytes(kBytes, i));
        ++intact;
      } else {
        EXPECT_THAT(error_of(lease),
                    AllOf(HasSubstr("t" + std::to_string(i)), HasSubstr("checksum")));
      }
    }
    EXPECT_EQ(intact == ids.size(), rate == 0);
  }
}

TEST_F(SimulatedCard, OverASlowLinkAGradientThatIsReadThereMayChangeAtOnce) {
  start(0, {.link_bytes_per_second = 1e8, .latency = std::chrono::milliseconds(20)});
  Workbench bench;
  constexpr size_t kElements = 5000;
  const TensorId gradient = must(engine->add_parameter({.elements = kElements})).gradient;
  const std::vector<float> ones(kElements, 1);
  std::vector<Workbench::ByteSpan> reads;
  for (int i = 0; i < 3; ++i) {
    must(engine->accumulate(gradient, std::as_bytes(std::span(ones))));
    const Lease lease = must(engine->lease(gradient, Access::kRead, bench.stream()));
    reads.push_back(bench.read(bench.stream(), lease.bytes()));
  }
  for (float sum = 1; const Workbench::ByteSpan read : reads) {
    const ByteVector found = bench.finished(read);
    EXPECT_THAT(std::span(reinterpret_cast<const float*>(found.data()), kElements),
                ::testing::Each(sum++));
  }
}

TEST_F(SimulatedCard, SynchronizeWaitsForUploadsThatWereAskedForAhead) {
  start(60, {.link_bytes_per_second = 5e7});
  for (int i = 0; i < 3; ++i) must(step());
  must(engine->synchronize());
  const uint64_t before = engine->stats().uploaded_bytes;
  for (const Parameter& layer : layers)
    must(engine->lease(layer.weights, Access::kRead, stream).status());
  EXPECT_EQ(engine->stats().uploaded_bytes, before);
}

TEST_F(SimulatedCard, ABudgetChangesOnlyOnceWhatWasWrittenThereHasComeDown) {
  start(2, {.link_bytes_per_second = 1e6});
  must(engine->lease(layers[1].weights, Access::kOverwrite, stream).status());
  gpu->launch(static_cast<SimulatedGpu::Stream*>(stream.handle), std::chrono::milliseconds(50));
  must(engine->lease(layers[0].weights, Access::kOverwrite, stream).status());
  must(engine->set_budgets({.disk = Bytes::gib(1)}));
  EXPECT_EQ(engine->stats().downloaded_bytes, bytes_of(0) + bytes_of(1));
}

TEST_F(SimulatedCard, OverASlowLinkAStreamNeverSeesWhatHasNotArrived) {
  config.device_budget = Bytes(4 * kBytes);
  start(0, {.link_bytes_per_second = 1e8, .latency = std::chrono::microseconds(500)});
  Workbench bench;
  const auto ids = add_several(*engine, 12, 20'000);
  std::vector<Workbench::ByteSpan> reads;
  for (size_t i = 0; i < 4 * ids.size(); ++i) {
    const Lease lease = must(engine->lease(ids[i % ids.size()], Access::kRead, bench.stream()));
    // Within the card, so that this takes no time.
    const auto copy = bench.allocate(20'000);
    must(bench.device().copy(bench.stream(), tier::Direction::kWithin, copy.data(),
                             lease.bytes().data(), copy.size()));
    reads.push_back(bench.read(bench.stream(), copy));
    if (i % ids.size() == 11) must(write_all(*engine, ids[1], random_bytes(20'000, 1)));
    back_end::finish(bench.stream());
  }
  for (size_t i = 0; i < reads.size(); ++i) {
    EXPECT_EQ(bench.finished(reads[i]), random_bytes(20'000, i % ids.size()));
  }
  EXPECT_GT(engine->stats().stalls.device_seconds, 0);
}

}  // namespace
}  // namespace spillway::testing
