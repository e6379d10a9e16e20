// The choice of blocks and groups, and what a block does to the traffic.

#include "engine/plan/blocks.h"
#include "engine/plan/grouping.h"
#include "tests/engine/fixture.h"

namespace spillway::testing {
namespace {

using ::testing::ElementsAre;

// Each point has weights of its own, of 100 bytes. Its name is its place.
std::vector<MicroBatchProfile::Point> points_with(const std::vector<uint64_t>& live_bytes) {
  std::vector<MicroBatchProfile::Point> points;
  points.reserve(live_bytes.size());
  for (const uint64_t live : live_bytes)
    points.push_back({points.size(), live, false, {{points.size(), 100}}});
  return points;
}

// The points at which a block begins, but for the first.
std::vector<uint64_t> edges_of(const engine::Blocks& blocks) {
  std::vector<uint64_t> edges;
  for (const Interleaving::Stop& stop : blocks.stops) {
    if (stop.block > edges.size()) edges.push_back(stop.point);
  }
  return edges;
}

TEST(Blocks, EndWhereLittleIsAlive) {
  const auto points = points_with({10, 50, 40, 11, 50, 40, 10, 50, 40, 12});
  const engine::Blocks blocks = engine::find_blocks(points, 700, UINT64_MAX);
  EXPECT_THAT(edges_of(blocks), ElementsAre(3, 6, 9));
  EXPECT_EQ(blocks.live_bytes, 12);
  EXPECT_EQ(blocks.repeated_share, 0);
}

TEST(Blocks, AreCutWithinALayerThatExceedsTheRoom) {
  const auto points = points_with({10, 90, 40, 90, 10, 90, 40, 90});
  EXPECT_THAT(edges_of(engine::find_blocks(points, 200, 50)), ElementsAre(2, 4, 6));
}

TEST(Blocks, OutgrowTheRoomBeforeTheyEndAtAClosedOrCostlyPoint) {
  auto points = points_with({10, 10, 10, 10, 99, 99, 10, 10});
  points[2].closed = points[3].closed = true;
  const engine::Blocks blocks = engine::find_blocks(points, 100, 50);
  EXPECT_THAT(edges_of(blocks), ElementsAre(1, 6, 7));
  EXPECT_EQ(blocks.repeated_share, 5.0 / 8);
  EXPECT_FALSE(blocks.stops[1].fits);
}

// 16 micro-batches of a model with 7 billion parameters in bf16.
uint64_t size_chosen(engine::StepLoad load, double saved_bytes) {
  load.micro_batches = 16;
  load.weight_bytes = load.gradient_bytes = 14e9;
  load.state_bytes = 70e9;
  std::vector<engine::Grouping> options;
  for (const uint64_t size : engine::group_sizes(load.micro_batches))
    options.push_back({size, static_cast<double>(size - 1) * saved_bytes});
  return options[load.choose(options)].size;
}

TEST(Groups, DivideTheMicroBatchesEvenly) {
  EXPECT_THAT(engine::group_sizes(16), ElementsAre(16, 8, 6, 4, 3, 2, 1));
  EXPECT_THAT(engine::group_sizes(1), ElementsAre(1));
  EXPECT_EQ(engine::group_sizes(1000).front(), 63);
}

TEST(Groups, AreTakenOnlyIfTheySaveMoreThanTheirActivationsCost) {
  EXPECT_EQ(size_chosen({.host_bytes = 8e9}, 1e9), 16);
  EXPECT_EQ(size_chosen({.host_bytes = 8e9}, 30e9), 1);
  EXPECT_EQ(size_chosen({.host_bytes = 200e9}, 1e6), 1);
}

TEST(Groups, OnADeviceMayMoveMoreToHideTheUpdate) {
  engine::StepLoad load{
      .host_bytes = 28e9, .device_bytes = 16e9, .on_device = true, .drive = {7e9, 2e9}};
  EXPECT_LT(size_chosen(load, 1.5e9), 16);
  load.pass_seconds = 4;
  EXPECT_EQ(size_chosen(load, 1.5e9), 16);
  EXPECT_EQ(size_chosen(load, 20e9), 1);
}

// The mean bytes that a pass reads once the order is known. Reads ahead may end in their own pass
// or in the next, so one pass alone says little. Each turn leaves out another tensor.
uint64_t bytes_read_in_turns(int turns) {
  constexpr size_t kBlock = 4;
  constexpr int kCountedPasses = 8;
  const ScratchDir dir;
  Store store = must(Store::create(config_in(dir, Bytes::kib(512))));
  const std::vector<TensorId> tensors = add_several(store, 16 * kBlock, 24 << 10);
  uint64_t before = 0;
  for (int pass = 0; pass < 3 + kCountedPasses; ++pass) {
    if (pass == 3) before = store.stats().disk_read_bytes;
    for (size_t first = 0; first < tensors.size(); first += kBlock) {
      store.begin_block();
      for (int turn = 0; turn < turns; ++turn) {
        for (size_t i = 0; i < kBlock; ++i) {
          if (turn > 0 && i == (turn + pass) % kBlock) continue;
          EXPECT_EQ(copy_of(must(store.lease(tensors[first + i]))),
                    random_bytes(24 << 10, first + i));
        }
      }
    }
    store.end_block();
  }
  return (store.stats().disk_read_bytes - before) / kCountedPasses;
}

TEST(Turns, WithinABlockReadNoMoreThanOneDoes) {
  const uint64_t alone = bytes_read_in_turns(1);
  EXPECT_GT(alone, Bytes::kib(512).count());
  EXPECT_LT(bytes_read_in_turns(6), alone * 11 / 10);
}

}  // namespace
}  // namespace spillway::testing
