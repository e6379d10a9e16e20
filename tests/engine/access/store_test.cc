#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <latch>

#include "tests/engine/fixture.h"

namespace spillway::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr size_t kKiB = 1024;

class StoreTest : public ::testing::Test {
 protected:
  Store open() const { return must(Store::create(config)); }

  const ScratchDir dir;
  // 64 chunks of 4 KiB, of which leases may hold 50.
  Config config = config_in(dir, Bytes::kib(256));
};

// Random operations on tensors of every size, beside plain vectors.
void exercise(Store& store, uint64_t seed, size_t max_bytes, int operations) {
  SCOPED_TRACE(::testing::Message() << "seed " << seed);
  std::mt19937_64 random(seed);
  std::vector<std::pair<TensorId, ByteVector>> model(12);
  for (int i = 0; i < operations; ++i) {
    auto& [id, bytes] = model[random() % model.size()];
    if (id == TensorId::kNone || random() % 10 == 0) {
      store.remove(id);
      bytes.assign(random() % (random() % 2 == 0 ? max_bytes : 3000), 0);
      id = must(store.add({"t", DType::kByte, bytes.size(), kRoles[random() % kRoles.size()]}));
    }
    const bool whole = random() % 2 == 0;
    const size_t begin = whole ? 0 : random() % (bytes.size() + 1);
    const size_t count = whole ? bytes.size() : random() % (bytes.size() - begin + 1);
    const auto part = std::span(bytes).subspan(begin, count);
    const ByteVector fresh = random_bytes(count, random());

    const auto& [other_id, other_bytes] = model[random() % model.size()];
    const auto access = static_cast<Access>(random() % 3);
    std::vector<Range> ranges = {{id, access, begin, count}};
    if (other_id != TensorId::kNone) ranges.push_back({other_id});
    switch (random() % 5) {
      case 0:
        must(store.write(id, std::as_bytes(std::span(fresh)), begin));
        std::ranges::copy(fresh, part.begin());
        break;
      case 1:
        store.prefetch(other_id);
        ASSERT_EQ(must(read_all(store, id, bytes.size())), bytes);
        break;
      default:
        const Lease lease = must(store.lease(ranges));
        ASSERT_TRUE(ranges.size() == 1 || copy_of(lease, 1) == other_bytes);
        ASSERT_TRUE(access == Access::kOverwrite || std::ranges::equal(lease.as<uint8_t>(), part));
        if (access == Access::kRead) break;
        std::ranges::copy(fresh, lease.as<uint8_t>().begin());
        std::ranges::copy(fresh, part.begin());
    }
  }
  for (const auto& [id, bytes] : model) {
    EXPECT_TRUE(id == TensorId::kNone || must(read_all(store, id, bytes.size())) == bytes);
    store.remove(id);
  }
}

TEST_F(StoreTest, RandomWorkLosesNoByteAndIsNeverRefusedForFragmentation) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    config.io_backend = seed % 2 == 0 ? IoBackend::kAuto : IoBackend::kThreads;
    config.queue_depth = 1 << seed % 5;
    config.thresholds.host = seed % 3 == 0 ? Watermarks{1, 1} : Watermarks{0.5, 0.9};
    config.thresholds.min_spill_size = Bytes::kib(seed % 4);
    const auto faults = std::make_shared<Faults>();
    faults->seed = seed;
    Store store = seed < 8 ? open() : faulty_engine(config, faults);
    exercise(store, seed, 100 * kKiB, 400);  // two of these take all that leases may hold

    const Stats stats = store.stats();
    EXPECT_GT(stats.disk_read_bytes, 0);
    EXPECT_LE(stats.host.peak_bytes, 256 * kKiB);
    EXPECT_EQ(stats.host.used_bytes, 0);
    for (const Role role : kRoles) {
      EXPECT_EQ(stats.host.bytes_by_role[role] + stats.disk.bytes_by_role[role], 0);
    }
  }
}

TEST_F(StoreTest, ThreadsWhoseLeasesDoNotFitTogetherTakeTurns) {
  Store store = open();
  std::vector<std::future<void>> threads;
  for (uint64_t seed = 100; seed < 104; ++seed) {
    threads.push_back(
        std::async(std::launch::async, exercise, std::ref(store), seed, 80 * kKiB, 400));
  }
  for (auto& thread : threads) thread.get();
  EXPECT_LE(store.stats().host.peak_bytes, 256 * kKiB);
}

TEST_F(StoreTest, ThreadsThatWaitForEachOtherAreRefusedInsteadOfHanging) {
  Settings settings = must(Settings::resolve(config));
  settings.lease_patience = std::chrono::hours(1);
  Store store = faulty_engine(settings, std::make_shared<Faults>());
  const auto ids = add_several(store, 4, 80 * kKiB);
  std::latch both_hold(2);
  const auto nest = [&](size_t first) {
    const Lease outer = must(store.lease(ids[first]));
    both_hold.arrive_and_wait();
    return error_of(store.lease(ids[first + 1]));
  };
  auto other = std::async(std::launch::async, nest, 2);
  const std::string mine = nest(0);
  EXPECT_THAT(mine + other.get(), HasSubstr("other leases hold 160 KiB"));
}

TEST_F(StoreTest, ALeaseThatNeverEndsElsewhereLeadsToARefusal) {
  Settings settings = must(Settings::resolve(config));
  settings.lease_patience = std::chrono::milliseconds(20);
  Store store = faulty_engine(settings, std::make_shared<Faults>());
  const auto ids = add_several(store, 2, 160 * kKiB);
  const Lease held = must(store.lease(ids[0]));
  EXPECT_THAT(std::async(std::launch::async, [&] { return error_of(store.lease(ids[1])); }).get(),
              HasSubstr("other leases hold 160 KiB"));
}

TEST_F(StoreTest, TheHostBudgetThatARefusalSuggestsIsTheSmallestThatWorks) {
  for (const size_t bytes : {201 * kKiB, 2040 * kKiB, 30000 * kKiB}) {
    const auto attempt = [&](Bytes budget) {
      Store store = must(Store::create(config_in(dir, budget)));
      return error_of(store.lease(must(store.add({"fc.weight", DType::kByte, bytes}))));
    };
    const std::string refusal = attempt(Bytes::kib(256));
    EXPECT_THAT(refusal, AllOf(HasSubstr("fc.weight needs"), HasSubstr("host budget is 256 KiB")));
    const Bytes budget = suggested("host_budget", refusal);
    EXPECT_EQ(attempt(budget), "OK");
    const uint64_t unit = budget < Bytes::mib(8) ? kKiB : kKiB * kKiB;
    EXPECT_NE(attempt(Bytes(budget.count() - unit)), "OK");
  }
}

TEST_F(StoreTest, TheDiskBudgetIsHardAndARefusalLosesNothing) {
  const auto fill = [&](Store& store) {
    const TensorId kept = add_random(store, 100 * kKiB, 1);
    const TensorId large = must(store.add({"large", DType::kByte, 1000 * kKiB}));
    std::string result = error_of(write_all(store, large, random_bytes(1000 * kKiB, 2)));
    EXPECT_EQ(must(read_all(store, kept, 100 * kKiB)), random_bytes(100 * kKiB, 1));
    EXPECT_LE(store.stats().disk.peak_bytes, config.disk_budget->count());
    return result;
  };
  config.disk_budget = Bytes::kib(500);
  Store small = open();
  config.disk_budget = suggested("disk_budget", fill(small));
  EXPECT_EQ(config.disk_budget, Bytes::kib(1100));
  Store enough = open();
  EXPECT_EQ(fill(enough), "OK");
}

TEST_F(StoreTest, ATensorLargerThanTheBudgetCanBeStreamedAndLeasedInParts) {
  Store store = open();
  const ByteVector bytes = random_bytes(2000 * kKiB, 5);
  const TensorId id = add_random(store, bytes.size(), 5);
  EXPECT_EQ(must(read_all(store, id, bytes.size())), bytes);
  const Range part{id, Access::kRead, 1'000'001, 150'000};
  EXPECT_TRUE(std::ranges::equal(must(store.lease({&part, 1})).as<uint8_t>(),
                                 std::span(bytes).subspan(1'000'001, 150'000)));
}

TEST_F(StoreTest, NothingTouchesTheDiskWhileEverythingFits) {
  config.disk_budget = Bytes(0);
  Store store = open();
  for (const TensorId id : add_several(store, 8, 32 * kKiB)) (void)must(store.lease(id));
  EXPECT_EQ(store.stats().host.used_bytes, 256 * kKiB);
  EXPECT_EQ(store.stats().disk_written_bytes, 0);
}

TEST_F(StoreTest, SmallTensorsShareChunks) {
  config.disk_budget = Bytes(0);
  Store store = open();
  const auto ids = add_several(store, 2000, 64);
  EXPECT_EQ(store.stats().host.used_bytes, 128 * kKiB);
  EXPECT_EQ(copy_of(must(store.lease(ids[1234]))), random_bytes(64, 1234));
}

TEST_F(StoreTest, AChunkThatSmallTensorsAreFillingIsNotWrittenForEachOfThem) {
  for (const size_t large_bytes : {0 * kKiB, 16 * kKiB}) {
    Store store = open();
    for (int layer = 0; layer < 1000; ++layer) {
      if (large_bytes > 0) add_several(store, 1, large_bytes);
      add_several(store, 1, 512);
    }
    const Stats stats = store.stats();
    EXPECT_GT(stats.disk_written_bytes, 0);
    EXPECT_LE(stats.disk_written_bytes, 1000 * (large_bytes + 512));
    EXPECT_EQ(stats.disk_read_bytes, 0);
  }
}

TEST_F(StoreTest, ACycleKeepsAShareInMemoryPrefetchesTheRestAndWritesItOnce) {
  config.host_budget = Bytes::mib(1);
  Store store = open();
  const auto ids = add_several(store, 64, 32 * kKiB);
  const auto cycles = [&](int count) {
    for (int i = 0; i < count; ++i) {
      for (const TensorId id : ids) (void)must(store.lease(id));
    }
    return store.stats();
  };
  const Stats before = cycles(3);
  const Stats after = cycles(10);
  const uint64_t read = after.disk_read_bytes - before.disk_read_bytes;
  // Evicting the least recently used would read all 2 MiB in each cycle.
  EXPECT_LT(read / 10, 1400 * kKiB);
  EXPECT_LE(after.disk_written_bytes, 2048 * kKiB);
  EXPECT_LT(after.demand_read_bytes - before.demand_read_bytes, read / 10);
}

TEST_F(StoreTest, WhatIsAlwaysOverwrittenIsNeverRead) {
  Store store = open();
  const auto ids = add_several(store, 40, 32 * kKiB);
  for (int round = 0; round < 4; ++round) {
    for (const TensorId id : ids) (void)must(store.lease(id, Access::kOverwrite));
  }
  EXPECT_GT(store.stats().disk_written_bytes, 0);
  EXPECT_EQ(store.stats().disk_read_bytes, 0);
}

TEST_F(StoreTest, ALeaseThatOverwritesShowsNoOtherTensorsBytes) {
  constexpr size_t kEach = 32 << 10;
  Store small = must(Store::create(config_in(dir, Bytes::kib(256))));
  const std::vector<TensorId> ids = add_several(small, 32, kEach);
  for (size_t i = 0; i < ids.size(); ++i) {
    const ByteVector own = random_bytes(kEach, i);
    const ByteVector shown = copy_of(must(small.lease(ids[i], Access::kOverwrite)));
    EXPECT_TRUE(std::ranges::equal(shown, own, [](auto a, auto b) { return a == b || a == 0; }))
        << i;
  }
}

TEST_F(StoreTest, PrefetchingFarMoreThanFitsBacksOff) {
  config.thresholds.prefetch_depth = Bytes::gib(1);
  Store store = open();
  const auto ids = add_several(store, 40, 40 * kKiB);
  for (int round = 0; round < 3; ++round) {
    for (const TensorId id : ids) store.prefetch(id);
    for (size_t i = 0; i < ids.size(); ++i) {
      ASSERT_EQ(copy_of(must(store.lease(ids[i]))), random_bytes(40 * kKiB, i));
    }
  }
}

TEST_F(StoreTest, ThresholdsKeepRolesAndSmallTensorsOffTheDisk) {
  config.thresholds.lowest_tier.activation = Tier::kHost;
  config.thresholds.min_spill_size = Bytes::kib(10);
  Store store = open();
  add_random(store, 64 * kKiB, 1, Role::kActivation);
  add_random(store, 8 * kKiB, 2, Role::kOptimizerState);
  add_several(store, 20, 64 * kKiB);
  const Stats stats = store.stats();
  EXPECT_GT(stats.disk.bytes_by_role.parameter, 0);
  EXPECT_EQ(stats.disk.bytes_by_role.activation + stats.disk.bytes_by_role.optimizer_state, 0);
  EXPECT_EQ(stats.host.bytes_by_role.activation, 64 * kKiB);
}

TEST_F(StoreTest, ThresholdsThatCannotWorkAreRefusedAndTheOldOnesStay) {
  Store store = open();
  add_several(store, 20, 64 * kKiB);
  Thresholds thresholds = store.thresholds();
  thresholds.lowest_tier.parameter = Tier::kHost;
  EXPECT_THAT(error_of(store.set_thresholds(thresholds)), HasSubstr("keeps 1.25 MiB off the disk"));
  EXPECT_THAT(error_of(store.set_thresholds({.host = {0.9, 0.5}})), HasSubstr("low <= high"));
  EXPECT_EQ(store.thresholds().lowest_tier.parameter, Tier::kDisk);
}

TEST_F(StoreTest, LowerWatermarksFreeMemoryAtOnce) {
  Store store = open();
  for (int round = 0; round < 2; ++round) {
    for (const TensorId id : add_several(store, 20, 64 * kKiB)) (void)must(store.lease(id));
  }
  must(store.set_thresholds({.host = {0.25, 0.5}}));
  // Dirty chunks leave in the background.
  EXPECT_TRUE(eventually([&] { return store.stats().host.used_bytes <= 128 * kKiB; }));
  EXPECT_GT(store.stats().host.used_bytes, 0);
}

TEST_F(StoreTest, MistakesAreNamed) {
  Store store = open();
  const TensorId id = must(store.add({"w", DType::kFloat32, 10}));
  EXPECT_THAT(error_of(write_all(store, id, ByteVector(44))), HasSubstr("w has 10 elements"));
  EXPECT_THAT(error_of(write_all(store, id, ByteVector(3))), HasSubstr("not a whole number"));
  EXPECT_THAT(error_of(store.add({"w", DType::kFloat32, UINT64_MAX})), HasSubstr("too many"));
  store.remove(id);
  EXPECT_THAT(error_of(store.lease(id)), HasSubstr("it was removed"));

  EXPECT_THAT(error_of(Store::create({.host_budget = Bytes(768)})),
              HasSubstr("set host_budget to 60 KiB or more"));
  EXPECT_THAT(error_of(Store::create({.chunk_size = Bytes(5000)})), HasSubstr("power of two"));
  EXPECT_THAT(error_of(Store::create({.threads = 0})), HasSubstr("threads is 0"));
  EXPECT_THAT(error_of(Store::create({.spill_dirs = {dir.path() / "gone"}})), HasSubstr("gone"));
  EXPECT_TRUE(std::filesystem::is_empty(dir.path()));
}

TEST_F(StoreTest, ALeaseOutlivesItsTensorAndItsStore) {
  std::optional<Store> store = open();
  const TensorId id = add_random(*store, 20 * kKiB, 3);
  const Lease lease = must(store->lease(id));
  store->remove(id);
  add_several(*store, 20, 64 * kKiB);
  store.reset();
  EXPECT_EQ(copy_of(lease), random_bytes(20 * kKiB, 3));
}

TEST_F(StoreTest, AForkedChildIsToldNoAndDisturbsNothing) {
  std::optional<Store> store = open();
  const auto ids = add_several(*store, 20, 64 * kKiB);
  std::optional<Lease> lease = must(store->lease(ids[1]));
  const pid_t child = fork();
  if (child == 0) {
    const bool told = absl::IsFailedPrecondition(store->lease(ids[0]).status());
    lease.reset();
    store.reset();
    _exit(told ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(copy_of(must(store->lease(ids[0]))), random_bytes(64 * kKiB, 0));
}

}  // namespace
}  // namespace spillway::testing
