#include "core/spread.h"

#include <gtest/gtest.h>

#include <random>

namespace spillway {
namespace {

TEST(Spread, EachElementHasOnePlaceInOneShare) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const Spread spread = Spread::of_elements(random() % (1 << (trial % 17)), 1 + trial % 7);
    std::vector<uint64_t> counts(spread.ranks);
    spread.each_run(0, spread.size, [&](int owner, uint64_t at, uint64_t length) {
      ASSERT_EQ(spread.before(owner, at), counts[owner]);
      ASSERT_EQ(spread.place_of(owner, counts[owner] + length - 1), at + length - 1);
      counts[owner] += length;
    });
    for (int rank = 0; rank < spread.ranks; ++rank) {
      EXPECT_EQ(spread.size_at(rank), counts[rank]);
      EXPECT_EQ(spread.in_bytes(8, 32).size_at(rank), divide_up(counts[rank], 32) * 8);
    }
  }
}

TEST(Spread, SharesOfALargeTensorAreEven) {
  for (const int ranks : {2, 3, 5, 64}) {
    for (uint64_t elements = uint64_t{1024} * ranks; elements < 1 << 26; elements += elements / 7) {
      const uint64_t most = Spread::of_elements(elements, ranks).size_at(0);
      EXPECT_LE(most * ranks, elements + elements / 32) << elements << " on " << ranks;
    }
  }
}

}  // namespace
}  // namespace spillway
