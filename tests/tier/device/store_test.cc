// Leases and hand-ins on any device. The caller's streams are made late on purpose.

#include <future>

#include "tests/engine/fixture.h"
#include "tests/tier/device/workbench.h"

namespace spillway::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr size_t kBytes = 64 << 10;
constexpr size_t kFloats = kBytes / sizeof(float);

ByteVector floats(float value, size_t count = kFloats) {
  const std::vector<float> values(count, value);
  const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
  return {bytes, bytes + count * sizeof(float)};
}

class DeviceStore : public ::testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_DEVICE();
    bench.emplace();
    stream = bench->stream();
    other = bench->other_stream();
  }

  // With room on the device for that many tensors of kBytes.
  Engine open(size_t tensors) {
    config.device_budget = Bytes(tensors * kBytes);
    return open();
  }
  Engine open() const {
    Engine engine = must(Engine::create(config));
    must(engine.use_device(back_end::device_index()));
    return engine;
  }
  Workbench::ByteSpan look(Store& store, TensorId id, DeviceStream on) {
    return bench->read(on, must(store.lease(id, Access::kRead, on)).bytes());
  }
  Workbench::ByteSpan look_late(Store& store, TensorId id) {
    const Lease lease = must(store.lease(id, Access::kRead, stream));
    back_end::dawdle(stream, 100ms);
    return bench->read(stream, lease.bytes());
  }
  std::vector<Parameter> add_layers(Engine& engine, size_t count) {
    std::vector<Parameter> layers(count);
    for (Parameter& layer : layers) layer = must(engine.add_parameter({.elements = kFloats}));
    ones = bench->allocate(kBytes);
    bench->write(stream, ones, floats(1));
    return layers;
  }
  void take_steps(Engine& engine, std::span<const Parameter> layers, int count) {
    for (int step = 0; step < count; ++step) {
      for (const Parameter& layer : layers) look(engine, layer.weights, stream);
      for (size_t i = layers.size(); i-- > 0;) {
        look(engine, layers[i].weights, stream);
        must(engine.accumulate(layers[i].gradient, ones, stream));
      }
      must(engine.step(layers, {}));
      for (const Parameter& layer : layers) must(engine.clear(layer.gradient));
    }
  }

  const ScratchDir dir;
  Config config = config_in(dir, Bytes::kib(256));
  std::optional<Workbench> bench;
  DeviceStream stream;
  DeviceStream other;
  std::span<std::byte> ones;
};

TEST_F(DeviceStore, AnUploadWaitsForTheKernelThatStillReadsItsMemory) {
  Engine engine = open(1);
  const auto ids = add_several(engine, 2, kBytes);
  const auto first = look_late(engine, ids[0]);
  const auto second = look(engine, ids[1], other);
  EXPECT_EQ(bench->finished(first), random_bytes(kBytes, 0));
  EXPECT_EQ(bench->finished(second), random_bytes(kBytes, 1));
}

TEST_F(DeviceStore, SoDoesALeaseThatOverwritesItOnAnotherStream) {
  Engine engine = open(1);
  const auto ids = add_several(engine, 2, kBytes);
  const auto first = look_late(engine, ids[0]);
  bench->write(other, must(engine.lease(ids[1], Access::kOverwrite, other)).bytes(), floats(7));
  EXPECT_EQ(bench->finished(first), random_bytes(kBytes, 0));
  EXPECT_EQ(must(read_all(engine, ids[1], kBytes)), floats(7));
  EXPECT_EQ(engine.stats().uploaded_bytes, kBytes);
}

TEST_F(DeviceStore, SoDoesAGradientThatIsHandedInOnAnotherStream) {
  Engine engine = open(1);
  const Parameter layer = add_layers(engine, 1)[0];
  bench->finished();
  const auto first = look_late(engine, add_random(engine, kBytes, 0));
  must(engine.accumulate(layer.gradient, ones, other));
  EXPECT_EQ(bench->finished(first), random_bytes(kBytes, 0));
  EXPECT_EQ(must(read_all(engine, layer.gradient, kBytes)), floats(1));
}

TEST_F(DeviceStore, SoDoesFreeingItWhenTheStoreEnds) {
  Workbench::ByteSpan read;
  {
    Engine engine = open(1);
    read = look_late(engine, add_random(engine, kBytes, 0));
  }
  EXPECT_EQ(bench->finished(read), random_bytes(kBytes, 0));
}

TEST_F(DeviceStore, AHandInTakesTheValuesAsTheStreamHasThemAtThatPoint) {
  Engine engine = open(4);
  const Parameter layer = add_layers(engine, 1)[0];
  back_end::dawdle(stream, 50ms);
  for (const float value : {2.0F, 3.0F, 4.0F}) {
    bench->write(stream, ones, floats(value));
    must(engine.accumulate(layer.gradient, ones, stream));
  }
  bench->write(stream, ones, floats(100));
  EXPECT_EQ(must(engine.clip_grad_norm({&layer, 1}, 1e9)).norm, 9 * std::sqrt(kFloats));
  EXPECT_EQ(bench->finished(look(engine, layer.gradient, other)), floats(9));
  EXPECT_EQ(engine.stats().device.bytes_by_role.gradient, 0);
}

TEST_F(DeviceStore, AGradientWithAnOwnerGoesDownFromWhereItIsAndIsLetGoByItsCaller) {
  Engine engine = open(16);  // so two may be on their way
  const auto layers = add_layers(engine, 6);
  std::vector<std::thread::id> let_go_by;
  for (size_t i = 0; i < layers.size(); ++i) {
    const std::span<std::byte> made = bench->allocate(kBytes);
    back_end::dawdle(stream, 10ms);
    bench->write(stream, made, floats(static_cast<float>(i)));
    const auto reuse = [&, made](const void* /*owner*/) {
      let_go_by.push_back(std::this_thread::get_id());
      bench->write(other, made, floats(-1));
    };
    must(engine.accumulate(layers[i].gradient, made, 0, stream, {made.data(), reuse}));
    EXPECT_EQ(let_go_by.size(), std::max<size_t>(i, 1) - 1);
  }
  must(engine.synchronize());
  EXPECT_EQ(let_go_by, std::vector(layers.size(), std::this_thread::get_id()));
  for (size_t i = 0; i < layers.size(); ++i) {
    EXPECT_EQ(must(read_all(engine, layers[i].gradient, kBytes)), floats(static_cast<float>(i)));
  }
  EXPECT_EQ(engine.stats().device.peak_bytes, 0);
}

TEST_F(DeviceStore, TheMemoryOfALeaseThatOverwritesShowsNoOtherTensorsBytes) {
  Engine engine = open(1);
  look(engine, add_random(engine, kBytes, 0), stream);
  const TensorId fresh = must(engine.add({.elements = kFloats}));
  must(engine.lease(fresh, Access::kOverwrite, stream).status());
  EXPECT_EQ(must(read_all(engine, fresh, kBytes)), floats(0));
}

TEST_F(DeviceStore, PartsOfAGradientAddUpAsOnTheHost) {
  Engine engine = open(4);
  const Parameter layer = add_layers(engine, 1)[0];
  constexpr size_t kSplit = 5001;
  must(engine.accumulate(layer.gradient, ones.subspan(4 * kSplit), kSplit, stream));
  must(engine.accumulate(layer.gradient, ones, stream));
  must(engine.accumulate(layer.gradient, ones.first(4 * kSplit), 0, stream));
  EXPECT_EQ(must(engine.gradient_norm(layer.gradient)), 2 * std::sqrt(kFloats));
  must(engine.scale_gradient(layer.gradient, 0.25));
  EXPECT_EQ(must(engine.gradient_norm(layer.gradient)), 0.5 * std::sqrt(kFloats));
  EXPECT_EQ(must(read_all(engine, layer.gradient, kBytes)), floats(0.5));
  EXPECT_THAT(error_of(engine.scale_gradient(layer.gradient, 2)), HasSubstr("from 0 to 1"));
}

TEST_F(DeviceStore, TilesOfATensorBeyondTheBudgetAreFetchedAheadAndThoseThatFitStay) {
  config.host_budget = Bytes::mib(16);
  config.chunk_size = Bytes(4 * kBytes);  // larger than a tile
  constexpr size_t kTiles = 32;
  const ByteVector values = random_bytes(kTiles * kBytes, 0);
  for (const size_t room : {8, 40}) {
    Engine engine = open(room);
    const TensorId id = add_random(engine, kTiles * kBytes, 0);
    const auto passes = [&](int count) {
      for (size_t i = 0; i < count * kTiles; ++i) {
        const Range tile{id, Access::kRead, i % kTiles * kBytes, kBytes, /*tile=*/true};
        const auto read = bench->read(stream, must(engine.lease({&tile, 1}, stream)).bytes());
        EXPECT_TRUE(std::ranges::equal(bench->finished(read),
                                       std::span(values).subspan(tile.offset_elements, kBytes)));
      }
      must(engine.synchronize());
      return engine.stats();
    };
    const Stats before = passes(2);
    const Stats after = passes(3);
    EXPECT_LE(after.demand_uploaded_bytes - before.demand_uploaded_bytes, 3 * 2 * kBytes);
    EXPECT_EQ(after.uploaded_bytes == values.size(), room > kTiles);
  }
}

TEST_F(DeviceStore, ATileShowsWhatWasWrittenBeforeItInEitherTier) {
  Engine engine = open(4);
  const TensorId id = must(engine.add({.elements = kFloats}));
  const auto tile = [&] {
    const Range half{id, Access::kRead, kFloats / 2, Range::kToEnd, /*tile=*/true};
    return bench->finished(bench->read(stream, must(engine.lease({&half, 1}, stream)).bytes()));
  };
  EXPECT_EQ(tile(), floats(0, kFloats / 2));
  must(write_all(engine, id, floats(1)));
  EXPECT_EQ(tile(), floats(1, kFloats / 2));
  {
    const Lease whole = must(engine.lease(id, Access::kOverwrite, stream));
    bench->write(stream, whole.bytes(), floats(2));
    EXPECT_EQ(tile(), floats(2, kFloats / 2));
    back_end::dawdle(stream, 30ms);
    bench->write(stream, whole.bytes(), floats(3));
  }
  EXPECT_EQ(tile(), floats(3, kFloats / 2));
}

TEST_F(DeviceStore, WhatIsPinnedGrowsWithWhatIsStoredAndAnyLeaseCanBeCopied) {
  config = {.spill_dirs = config.spill_dirs, .chunk_size = Bytes::mib(1), .threads = 2};
  Engine engine = open();
  EXPECT_LE(engine.stats().pinned_bytes, Bytes::mib(4).count());
  constexpr size_t kEach = Bytes::mib(24).count();
  const std::span<std::byte> memory = bench->allocate(kEach);
  for (size_t i = 1; i <= 8; ++i) {
    const TensorId id = must(engine.add({"t", DType::kByte, kEach}));
    (void)must(engine.lease(id, Access::kRead, stream));
    // The third crosses the edge of a block, and a copy of it fails unless the blocks are joined.
    const Lease on_host = must(engine.lease(id));
    must(bench->device().copy(stream, tier::Direction::kUp, memory.data(), on_host.bytes().data(),
                              kEach));
    bench->finished();
    EXPECT_THAT(engine.stats().pinned_bytes,
                AllOf(::testing::Ge(i * kEach), ::testing::Le(i * kEach + Bytes::mib(68).count())));
  }
}

TEST_F(DeviceStore, EachTierSeesWhatWasWrittenInTheOther) {
  Engine engine = open(2);
  const TensorId id = must(engine.add({.elements = kFloats}));
  EXPECT_EQ(bench->finished(look(engine, id, stream)), floats(0));
  must(write_all(engine, id, floats(1)));
  EXPECT_EQ(bench->finished(look(engine, id, stream)), floats(1));
  std::ranges::fill(must(engine.lease(id, Access::kWrite)).as<float>(), 2.0F);
  {
    const Lease outer = must(engine.lease(id, Access::kWrite, stream));
    const Range tail{id, Access::kOverwrite, 10};
    back_end::dawdle(other, 30ms);
    bench->write(other, must(engine.lease({&tail, 1}, other)).bytes(), floats(3, kFloats - 10));
  }
  ByteVector expected = floats(3);
  std::ranges::copy(floats(2, 10), expected.begin());
  EXPECT_EQ(copy_of(must(engine.lease(id))), expected);
}

TEST_F(DeviceStore, AWriteSurvivesAnotherWriterThatWaitsForRoom) {
  Engine engine = open(2);
  const auto ids = add_several(engine, 3, kBytes);
  std::optional<Lease> first = must(engine.lease(ids[0], Access::kWrite, stream));
  std::optional<Lease> obstacle = must(engine.lease(ids[1], Access::kRead, stream));
  bench->write(stream, first->bytes(), floats(5));
  auto second = std::async(std::launch::async, [&] {
    const std::array<Range, 2> ranges = {{{ids[0], Access::kWrite}, {ids[2]}}};
    return engine.lease(ranges, other).status();
  });
  EXPECT_EQ(second.wait_for(50ms), std::future_status::timeout);
  first.reset();
  EXPECT_EQ(second.wait_for(50ms), std::future_status::timeout);
  obstacle.reset();
  must(second.get());
  EXPECT_EQ(must(read_all(engine, ids[0], kBytes)), floats(5));
}

TEST_F(DeviceStore, RandomWorkOnSeveralThreadsLosesNoByteAndIsNeverRefused) {
  config.host_budget = Bytes::kib(512);
  Engine engine = open(5);
  const auto exercise = [&](uint64_t seed) {
    SCOPED_TRACE(::testing::Message() << "seed " << seed);
    Workbench own;
    std::mt19937_64 random(seed);
    std::vector<std::pair<TensorId, ByteVector>> tensors(12);
    std::vector<std::pair<Workbench::ByteSpan, ByteVector>> reads;
    for (int i = 0; i < 400; ++i) {
      auto& [id, bytes] = tensors[i < 12 || random() % 4 != 0 ? i % 12 : random() % 12];
      const uint64_t action = i < 12 ? 0 : random() % 16;
      if (action == 0) {
        engine.remove(id);
        bytes.assign(random() % (2 * kBytes) >> random() % 8, 0);
        id = must(engine.add({"t", DType::kByte, bytes.size()}));
      } else if (action == 1) {
        must(write_all(engine, id, bytes = random_bytes(bytes.size(), random())));
      } else if (action == 2) {
        ASSERT_EQ(must(read_all(engine, id, bytes.size())), bytes);
      } else {
        const Access access = action < 4   ? Access::kOverwrite
                              : action < 6 ? Access::kWrite
                                           : Access::kRead;
        const Lease lease = must(engine.lease(id, access, own.stream()));
        if (access != Access::kOverwrite)
          reads.emplace_back(own.read(own.stream(), lease.bytes()), bytes);
        if (access == Access::kRead) continue;
        own.write(own.stream(), lease.bytes(), bytes = random_bytes(bytes.size(), random()));
      }
    }
    for (const auto& [read, expected] : reads) ASSERT_EQ(own.finished(read), expected);
  };
  auto second = std::async(std::launch::async, exercise, 1);
  exercise(2);
  second.get();
  EXPECT_LE(engine.stats().device.peak_bytes, config.device_budget->count());
  EXPECT_GT(engine.stats().disk_read_bytes, 0);
}

TEST_F(DeviceStore, ATensorLargerThanTheHostBudgetGoesUpAndComesDown) {
  Engine engine = open(16);
  const TensorId id = add_random(engine, 16 * kBytes, 0);
  EXPECT_EQ(bench->finished(look(engine, id, stream)), random_bytes(16 * kBytes, 0));
  bench->write(stream, must(engine.lease(id, Access::kWrite, stream)).bytes(),
               random_bytes(16 * kBytes, 1));
  EXPECT_EQ(must(read_all(engine, id, 16 * kBytes)), random_bytes(16 * kBytes, 1));
}

TEST_F(DeviceStore, WeightsThatFitGoUpOnceForEachUpdateAndFrozenOnesOnlyOnce) {
  Engine engine = open(20);
  const auto layers = add_layers(engine, 12);
  const TensorId frozen = add_random(engine, kBytes, 0);
  for (int step = 0; step < 5; ++step) {
    look(engine, frozen, stream);
    take_steps(engine, layers, 1);
  }
  for (const Parameter& layer : layers) look(engine, layer.weights, stream);
  const Stats stats = engine.stats();
  EXPECT_EQ(stats.uploaded_bytes, (1 + 6 * layers.size()) * kBytes);
  EXPECT_EQ(stats.downloaded_bytes, 5 * layers.size() * kBytes);
  EXPECT_EQ(stats.device.bytes_by_role.parameter, 13 * kBytes);
  EXPECT_EQ(stats.pinned_bytes, config.host_budget->count());
  EXPECT_NE(stats.device_name, "");
}

TEST_F(DeviceStore, WeightsThatDoNotFitAreFetchedAheadAndAShareOfThemStays) {
  config.host_budget = Bytes::mib(2);
  Engine engine = open(16);
  const auto ids = add_several(engine, 64, kBytes);
  const auto passes = [&](int count) {
    for (int pass = 0; pass < count; ++pass) {
      for (const TensorId id : ids) look(engine, id, stream);
    }
    must(engine.synchronize());
    return engine.stats();
  };
  const Stats before = passes(3);
  const Stats after = passes(6);
  EXPECT_LE(after.uploaded_bytes - before.uploaded_bytes, 6 * 58 * kBytes);
  EXPECT_LT(after.demand_read_bytes - before.demand_read_bytes,
            (after.disk_read_bytes - before.disk_read_bytes) / 5);
  EXPECT_LT(after.demand_uploaded_bytes - before.demand_uploaded_bytes, 6 * 4 * kBytes);
}

TEST_F(DeviceStore, AnUpdatedChunkGoesUpWithoutBeingReadBack) {
  config.log_length = 1;
  config.host_budget = Bytes::mib(1);
  Engine engine = open(40);
  const auto layers = add_layers(engine, 32);
  const auto read_in_steps = [&](int count) {
    take_steps(engine, layers, count);
    must(engine.synchronize());
    return engine.stats().disk_read_bytes;
  };
  const uint64_t before = read_in_steps(2);
  // Once for each of the weights, the gradient and the two moments, less what stays in memory.
  EXPECT_LE(read_in_steps(4) - before, 4 * 4 * layers.size() * kBytes);
}

TEST_F(DeviceStore, ARefusalNamesTheTensorsAndTheSmallestBudgetThatWorks) {
  const auto try_both = [&](Engine engine) {
    const std::array ids = {add_random(engine, kBytes, 0), add_random(engine, 3 * kBytes, 1)};
    look(engine, ids[0], stream);
    const std::array<Range, 2> ranges = {{{ids[0]}, {ids[1]}}};
    // The memory report follows, which changes from moment to moment.
    const auto first_line = [](const std::string& text) { return text.substr(0, text.find('\n')); };
    std::string refusal = first_line(error_of(engine.lease(ranges, stream)));
    EXPECT_EQ(first_line(error_of(engine.check_fits(ids, Tier::kDevice))), refusal);
    EXPECT_EQ(bench->finished(look(engine, ids[0], stream)), random_bytes(kBytes, 0));
    return refusal;
  };
  const std::string refusal = try_both(open(3));
  EXPECT_THAT(refusal,
              HasSubstr("t0, with t1, needs 256 KiB at once and the device budget is 192"));
  config.device_budget = suggested("device_budget", refusal);
  EXPECT_EQ(try_both(open()), "OK");
}

TEST_F(DeviceStore, BothBudgetsChangeDuringTrainingAndOneThatIsTooSmallIsRefused) {
  Engine steady = open(4);
  Engine tuned = open(4);
  const auto steady_layers = add_layers(steady, 8);
  const auto layers = add_layers(tuned, 8);
  take_steps(steady, steady_layers, 6);
  take_steps(tuned, layers, 2);
  for (const auto& [on_device, host] : {std::pair(12, Bytes::mib(3)), {2, Bytes::kib(128)}}) {
    must(tuned.set_budgets({.device = Bytes(on_device * kBytes), .host = host}));
    take_steps(tuned, layers, 2);
    const Stats stats = tuned.stats();
    EXPECT_LE(stats.device.used_bytes, on_device * kBytes);
    EXPECT_GT(stats.device.used_bytes, on_device * kBytes / 3);
    EXPECT_LE(stats.host.used_bytes, host.count());
    EXPECT_EQ(stats.pinned_bytes, host.count());
    EXPECT_EQ(stats.device.traffic_by_role.gradient.bytes_out, stats.downloaded_bytes);
  }
  EXPECT_THAT(error_of(tuned.set_budgets({.device = Bytes(1), .host = Bytes::mib(1)})),
              HasSubstr("set device_budget to 64 KiB"));
  {
    const Lease lease = must(tuned.lease(layers[0].weights));
    EXPECT_THAT(error_of(tuned.set_budgets({.host = Bytes::mib(1)})), HasSubstr("leases are in"));
  }
  EXPECT_EQ(tuned.stats().host.budget_bytes, 128 << 10);
  for (size_t i = 0; i < layers.size(); ++i) {
    EXPECT_TRUE(must(read_all(tuned, layers[i].weights, kBytes)) ==
                must(read_all(steady, steady_layers[i].weights, kBytes)));
  }
}

TEST_F(DeviceStore, KeptTensorsGoUpOnlyOnce) {
  Engine engine = open(4);
  const auto ids = add_several(engine, 12, kBytes);
  const TensorId kept = add_random(engine, kBytes, 12, Role::kActivation);
  const auto uploads_after_passes = [&] {
    for (int pass = 0; pass < 3; ++pass) {
      EXPECT_EQ(bench->finished(look(engine, kept, stream)), random_bytes(kBytes, 12));
      for (const TensorId id : ids) look(engine, id, stream);
    }
    return engine.stats().device.traffic_by_role.activation.bytes_in / kBytes;
  };
  must(engine.set_lowest_tier(kept, Tier::kDevice));
  EXPECT_EQ(uploads_after_passes(), 1);
  EXPECT_EQ(engine.stats().device.traffic_by_role.activation.hits, 2);
  EXPECT_THAT(error_of(engine.set_lowest_tier(add_random(engine, 3 * kBytes, 13), Tier::kDevice)),
              HasSubstr("set device_budget to 320 KiB"));
  must(engine.set_lowest_tier(kept, Tier::kDisk));
  EXPECT_GT(uploads_after_passes(), 1);
}

TEST_F(DeviceStore, MistakesAreNamed) {
  Engine engine = must(Engine::create(config));
  const auto ids = add_several(engine, 8, kBytes);
  EXPECT_THAT(error_of(engine.lease(ids[0], Access::kRead, stream)), HasSubstr("call use_device"));
  config.device_budget = Bytes(kBytes);
  engine = open();
  EXPECT_THAT(error_of(engine.use_device(99)), HasSubstr("make another one for device 99"));
  const Parameter layer = add_layers(engine, 1)[0];
  engine.rename(layer.gradient, "w.grad");
  const Lease lease = must(engine.lease(layer.weights, Access::kRead, stream));
  EXPECT_THAT(error_of(write_all(engine, layer.weights, floats(1))),
              HasSubstr("is leased on the device"));
  EXPECT_THAT(error_of(engine.accumulate(layer.gradient, ones, stream)),
              AllOf(HasSubstr("w.grad needs 64 KiB"), HasSubstr("other leases hold 64 KiB"),
                    HasSubstr("set device_budget to 128 KiB")));
}

TEST_F(DeviceStore, ADeviceCanJoinAStoreThatIsAlreadyFull) {
  Engine engine = must(Engine::create(config));
  const auto ids = add_several(engine, 80, 4096);
  must(engine.use_device(back_end::device_index()));
  const Parameter layer = add_layers(engine, 1)[0];
  must(engine.accumulate(layer.gradient, ones, stream));
  for (size_t i = 0; i < ids.size(); ++i) {
    EXPECT_EQ(bench->finished(look(engine, ids[i], stream)), random_bytes(4096, i));
  }
  EXPECT_LE(engine.stats().host.peak_bytes, config.host_budget->count());
}

}  // namespace
}  // namespace spillway::testing
