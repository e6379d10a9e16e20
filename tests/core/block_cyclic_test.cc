#include "core/block_cyclic.h"

#include <gtest/gtest.h>

#include <random>

namespace spillway {
namespace {

TEST(BlockCyclic, EachElementHasOnePlaceInOneShare) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const BlockCyclic layout =
        BlockCyclic::of_elements(random() % (1 << (trial % 17)), 1 + trial % 7);
    std::vector<uint64_t> counts(layout.ranks);
    layout.each_run(0, layout.size, [&](int owner, uint64_t at, uint64_t length) {
      ASSERT_EQ(layout.before(owner, at), counts[owner]);
      ASSERT_EQ(layout.place_of(owner, counts[owner] + length - 1), at + length - 1);
      counts[owner] += length;
    });
    for (int rank = 0; rank < layout.ranks; ++rank) {
      EXPECT_EQ(layout.size_at(rank), counts[rank]);
      EXPECT_EQ(layout.in_bytes(8, 32).size_at(rank), divide_up(counts[rank], 32) * 8);
    }
  }
}

TEST(BlockCyclic, SharesOfALargeTensorAreEven) {
  for (const int ranks : {2, 3, 5, 64}) {
    for (uint64_t elements = uint64_t{1024} * ranks; elements < 1 << 26; elements += elements / 7) {
      const uint64_t most = BlockCyclic::of_elements(elements, ranks).size_at(0);
      EXPECT_LE(most * ranks, elements + elements / 32) << elements << " on " << ranks;
    }
  }
}

}  // namespace
}  // namespace spillway
