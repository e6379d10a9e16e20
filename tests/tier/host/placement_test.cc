// The decisions that need no threads or disks.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <random>

#include "tier/disk/mover.h"
#include "tier/host/eviction_order.h"
#include "tier/host/frame_table.h"
#include "tier/host/ledger.h"
#include "tier/host/packer.h"

namespace spillway::tier {
namespace {

using Runs = std::vector<std::vector<Frame>>;

// One letter for each frame: free, movable, busy or held.
std::vector<FrameUse> frames(const std::string& picture) {
  std::vector<FrameUse> uses;
  for (const char c : picture) uses.push_back(static_cast<FrameUse>(std::string(".mbH").find(c)));
  return uses;
}

std::vector<Frame> absent(size_t count) {
  std::vector<Frame> run(count, kNoFrame);
  return run;
}

TEST(Windows, PreferTheGapThatNeedsNoCopy) {
  const WindowPlan plan = plan_windows(frames("m..m...m"), Runs{absent(3)});
  EXPECT_EQ(plan.obstacle, FrameUse::kFree);
  EXPECT_EQ(plan.starts[0], 4);
}

TEST(Windows, GrowAroundChunksThatAreAlreadyThere) {
  EXPECT_EQ(plan_windows(frames("....mm.."), Runs{{kNoFrame, 4, 5, kNoFrame}}).starts[0], 3);
}

TEST(Windows, CopyRatherThanWaitAndWaitRatherThanFail) {
  EXPECT_EQ(plan_windows(frames(".b.Hmmm"), Runs{absent(3)}).starts[0], 4);
  EXPECT_EQ(plan_windows(frames(".b.Hmm"), Runs{absent(3)}).obstacle, FrameUse::kBusy);
  EXPECT_EQ(plan_windows(frames("..H..H"), Runs{absent(3)}).obstacle, FrameUse::kHeld);
}

TEST(Windows, NeverMoveAHeldChunk) {
  const WindowPlan plan = plan_windows(frames("....Hmm"), Runs{{4, kNoFrame, kNoFrame}});
  EXPECT_EQ(plan.obstacle, FrameUse::kMovable);
  EXPECT_EQ(plan.starts[0], 4);
  EXPECT_EQ(plan_windows(frames("....H"), Runs{{4, kNoFrame}}).obstacle, FrameUse::kHeld);
}

TEST(FrameTable, AnyRunsThatFitBecomeAdjacentAndKeepTheirBytes) {
  constexpr size_t kFrames = 24;
  constexpr uint32_t kChunk = 4096;
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(::testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    std::vector<std::byte> memory(kFrames * kChunk);
    FrameTable table(memory, kChunk);
    std::vector<Chunk> chunks(kFrames, Chunk{.bytes = kChunk});
    std::vector<size_t> order(kFrames);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    for (const size_t i : order) {
      table.assign(chunks[i]);
      std::ranges::fill(table.memory_of(chunks[i]), static_cast<std::byte>(i));
    }
    std::vector<bool> resident(kFrames, true);
    for (size_t i = 0; i < kFrames; ++i) {
      if (random() % 3 == 0) table.release(chunks[i]), resident[i] = false;
    }
    std::vector<std::span<Chunk>> runs;
    for (size_t at = random() % 4; at < kFrames; at += runs.back().size()) {
      runs.push_back(std::span(chunks).subspan(at, std::min(kFrames - at, 1 + random() % 12)));
    }

    ASSERT_LE(table.arrange(runs), FrameUse::kMovable);
    for (const FrameJob& job : table.take_jobs()) job();
    EXPECT_TRUE(std::ranges::all_of(runs, FrameTable::adjacent));
    for (size_t i = 0; i < kFrames; ++i) {
      if (chunks[i].frame == kNoFrame) continue;
      EXPECT_EQ(table.owners()[chunks[i].frame], &chunks[i]);
      if (!resident[i]) continue;
      EXPECT_EQ(std::ranges::count(table.memory_of(chunks[i]), static_cast<std::byte>(i)), kChunk);
    }
  }
}

TEST(EvictionOrder, GivesUpWhatIsNeededLastOrLongOverdue) {
  Chunk early{.next_use = 10};
  Chunk middle{.next_use = 50};
  Chunk late{.next_use = 100};
  EvictionOrder<Chunk> order;
  EXPECT_EQ(order.furthest(0), nullptr);
  for (Chunk* chunk : {&middle, &late, &early}) order.insert(*chunk);
  EXPECT_EQ(order.furthest(20), &late);
  EXPECT_EQ(order.furthest(90), &early);
  order.erase(late);
  EXPECT_EQ(order.furthest(20), &middle);
}

TEST(EvictionOrder, TiesGoByAgeWhereverTheChunksLieAndTheNewestPackStaysLongest) {
  // Serials 1 and 3 are packs.
  std::array<uint64_t, 4> serials = {1, 2, 3, 4};
  do {
    std::array<Chunk, 4> chunks;
    EvictionOrder<Chunk> order;
    for (size_t i = 0; i < chunks.size(); ++i) {
      chunks[i] = {.bytes = 4096,
                   .smallest_tensor_bytes = serials[i] % 2 == 1 ? 2048U : 2049U,
                   .serial = serials[i]};
      order.insert(chunks[i]);
    }
    for (const uint64_t serial : {4, 2, 1, 3}) {
      ASSERT_EQ(order.furthest(0)->serial, serial);
      order.erase(*order.furthest(0));
    }
  } while (std::ranges::next_permutation(serials).found);
}

TEST(EvictionOrder, AmongTiedActivationsTheOldestLeavesFirst) {
  Chunk newer = {
      .role = Role::kActivation, .bytes = 4096, .smallest_tensor_bytes = 4096, .serial = 2};
  Chunk older = newer;
  older.serial = 1;
  EvictionOrder<Chunk> order;
  order.insert(newer);
  order.insert(older);
  EXPECT_EQ(order.furthest(0), &older);
}

TEST(Packer, PlacesNeverOverlapAndEveryPackClosesInTheEnd) {
  constexpr uint64_t kPack = 4096;
  std::mt19937 random(1);
  Packer packer(kPack);
  std::map<uint64_t, uint64_t> live;  // address to size
  std::map<uint64_t, int> tenants;
  size_t most_packs = 0;
  const auto give_back = [&](auto entry) {
    const uint64_t pack = entry->first / kPack;
    const bool last = --tenants[pack] == 0;
    EXPECT_EQ(packer.give_back({pack, entry->first % kPack}, entry->second), last);
    if (last) tenants.erase(pack);
    live.erase(entry);
  };
  for (int i = 0; i < 20000; ++i) {
    if (live.size() == 100) give_back(std::next(live.begin(), static_cast<int>(random() % 100)));
    const uint64_t bytes = 1 + random() % (kPack / 2);
    const auto [pack, offset] = packer.take(bytes);
    ASSERT_EQ(offset % 64, 0);
    ASSERT_LE(offset + bytes, kPack);
    const auto [entry, is_new] = live.emplace(pack * kPack + offset, bytes);
    ASSERT_TRUE(is_new);
    ASSERT_TRUE(entry == live.begin() ||
                std::prev(entry)->first + std::prev(entry)->second <= entry->first);
    ASSERT_TRUE(std::next(entry) == live.end() || entry->first + bytes <= std::next(entry)->first);
    ++tenants[pack];
    most_packs = std::max(most_packs, tenants.size());
  }
  EXPECT_LE(most_packs, 40) << "100 tensors of a quarter of a pack need 25 packs on average";
  while (!live.empty()) give_back(live.begin());
}

TEST(Lanes, DemandGoesBeforePrefetchBeforeWriteBackAndNoneStarves) {
  EXPECT_EQ(next_lane({1, 1, 1}, {1, 1, 1}), Lane::kDemand);
  EXPECT_EQ(next_lane({0, 1, 1}, {1, 1, 1}), Lane::kPrefetch);
  EXPECT_EQ(next_lane({9, 9, 1}, {5, 1, 0}), Lane::kWriteBack);
  EXPECT_EQ(next_lane({0, 0, 0}, {0, 0, 0}), std::nullopt);
}

TEST(Ledger, NeedsNoDiskUntilTheFramesAreOutgrown) {
  Ledger ledger{.existing = {.parameter = 4, .gradient = 1}, .announced = {.gradient = 4}};
  Thresholds thresholds;
  EXPECT_EQ(ledger.slots_needed(8, thresholds), 0);
  EXPECT_EQ(ledger.slots_needed(7, thresholds), 8);
  thresholds.lowest_tier.gradient = Tier::kHost;
  EXPECT_EQ(ledger.slots_needed(7, thresholds), 4);
}

TEST(ChunkStates, TheOnlyCopyCanBeNeitherDroppedNorChangedInFlight) {
  EXPECT_EQ(after(ChunkState::kDirty, ChunkEvent::kDrop), std::nullopt);
  EXPECT_EQ(after(ChunkState::kWriting, ChunkEvent::kDrop), std::nullopt);
  EXPECT_EQ(after(ChunkState::kWriting, ChunkEvent::kModify), std::nullopt);
  EXPECT_EQ(after(ChunkState::kWriting, ChunkEvent::kFail), ChunkState::kDirty);
}

TEST(ChunkStates, AChangeVoidsASealAndOnlyACheckMakesAReadClean) {
  EXPECT_EQ(after(ChunkState::kSealed, ChunkEvent::kDrop), std::nullopt);
  EXPECT_EQ(after(ChunkState::kSealed, ChunkEvent::kModify), ChunkState::kDirty);
  EXPECT_EQ(after(ChunkState::kUnchecked, ChunkEvent::kSucceed), std::nullopt);
  EXPECT_EQ(after(ChunkState::kChecking, ChunkEvent::kModify), std::nullopt);
}

}  // namespace
}  // namespace spillway::tier
