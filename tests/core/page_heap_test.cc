#include "core/page_heap.h"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>

#include "examples/common/process.h"

namespace spillway {
namespace {

constexpr uint64_t kMib = 1 << 20;

uint64_t resident_bytes(void* start, uint64_t bytes) {
  const auto page = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  std::vector<unsigned char> pages(bytes / page);
  EXPECT_EQ(mincore(start, bytes, pages.data()), 0);
  return page * std::ranges::count_if(pages, [](unsigned char flags) { return (flags & 1) != 0; });
}

uint64_t lazily_freed_bytes() {
  return process::read_counter("/proc/self/smaps_rollup", "LazyFree:") << 10;
}

uint64_t nothing_firm() { return 0; }

TEST(PageHeap, BlocksKeepTheirBytesWhileOthersComeAndGoAndPagesAreReleased) {
  const auto heap = PageHeap::create(256 * kMib, 2 * kMib);
  const auto churn = [&](int seed) {
    std::mt19937 random(seed);
    std::array<std::span<char>, 8> blocks;
    for (int i = 0; i < 200; ++i) {
      const size_t slot = random() % blocks.size();
      const auto mark = static_cast<char>(1 + seed * blocks.size() + slot);
      std::span<char>& block = blocks[slot];
      ASSERT_EQ(std::string_view(block.data(), block.size()), std::string(block.size(), mark));
      if (!block.empty()) heap->free(block.data());
      if (random() % 16 == 0) random() % 4 == 0 ? heap->trim() : heap->end_cycle(nothing_firm);
      const size_t bytes = 1 + random() % (3 * kMib);
      block = {static_cast<char*>(heap->allocate(bytes)), bytes};
      ASSERT_EQ(reinterpret_cast<uintptr_t>(block.data()) % 64, 0);
      std::memset(block.data(), mark, bytes);
    }
  };
  const std::jthread other(churn, 1);
  churn(0);
}

TEST(PageHeap, FreedNeighboursMergeAndAFullHeapSaysSo) {
  const auto heap = PageHeap::create(6 * kMib, kMib);
  const std::array blocks = {heap->allocate(2 * kMib), heap->allocate(2 * kMib),
                             heap->allocate(2 * kMib)};
  EXPECT_EQ(heap->allocate(1), nullptr);
  EXPECT_TRUE(heap->owns(blocks[2]));
  EXPECT_FALSE(heap->owns(&blocks));
  for (const size_t i : {0, 2, 1}) heap->free(blocks[i]);
  EXPECT_EQ(heap->allocate(UINT64_MAX), nullptr);
  EXPECT_EQ(heap->allocate(6 * kMib), blocks[0]);
}

TEST(PageHeap, KeepsIdlePagesUpToItsLimitAndNoFurther) {
  const auto heap = PageHeap::create(64 * kMib, 10 * kMib);
  for (const uint64_t bytes : {8 * kMib, 12 * kMib}) {
    void* const block = heap->allocate(bytes);
    std::memset(block, 1, bytes);
    heap->free(block);
    EXPECT_EQ(resident_bytes(block, bytes), bytes < 10 * kMib ? bytes : 0);
  }
}

TEST(PageHeap, KeepsPagesWhileEachCycleUsesThem) {
  const auto heap = PageHeap::create(64 * kMib, kMib);
  const auto use = [&](uint64_t bytes) {
    void* const block = heap->allocate(bytes);
    std::memset(block, 1, bytes);
    heap->free(block);
    return block;
  };
  heap->end_cycle(nothing_firm);
  void* const start = use(16 * kMib);
  heap->end_cycle(nothing_firm);
  EXPECT_EQ(resident_bytes(start, 16 * kMib), 16 * kMib);

  use(6 * kMib);
  heap->end_cycle(nothing_firm);
  EXPECT_EQ(resident_bytes(start, 16 * kMib), 6 * kMib);

  use(8 * kMib);
  heap->trim();
  EXPECT_EQ(resident_bytes(start, 16 * kMib), 0);
  use(8 * kMib);
  EXPECT_EQ(resident_bytes(start, 16 * kMib), 0);
}

TEST(PageHeap, OffersTheKernelOnlyTheKeptPagesBeyondTheFirmOnes) {
  const auto heap = PageHeap::create(64 * kMib, kMib);
  heap->end_cycle([]() -> uint64_t {
    ADD_FAILURE() << "an empty heap has no need to ask";
    return 0;
  });
  void* const block = heap->allocate(16 * kMib);
  std::memset(block, 1, 16 * kMib);
  heap->end_cycle([] { return 10 * kMib; });
  const uint64_t before = lazily_freed_bytes();
  heap->free(block);
  EXPECT_EQ(heap->kept_bytes(), 16 * kMib);
  // The kernel counts small pages in batches.
  EXPECT_NEAR(static_cast<double>(lazily_freed_bytes() - before), 6 * kMib, kMib);

  heap->keep_at_most(4 * kMib);
  EXPECT_EQ(resident_bytes(block, 16 * kMib), 4 * kMib);
}

TEST(PageHeap, KeepsNoMoreThanItIsAllowed) {
  const auto heap = PageHeap::create(64 * kMib, kMib);
  heap->end_cycle(nothing_firm);
  heap->keep_at_most(11 * kMib);
  void* const block = heap->allocate(16 * kMib);
  EXPECT_EQ(heap->untouched_bytes(), 16 * kMib);
  std::memset(block, 1, 16 * kMib);
  heap->free(block);
  EXPECT_EQ(heap->kept_bytes(), 10 * kMib);
  EXPECT_EQ(resident_bytes(block, 16 * kMib), 10 * kMib);

  heap->end_cycle(nothing_firm);
  heap->keep_at_most(6 * kMib);
  EXPECT_EQ(resident_bytes(block, 16 * kMib), 6 * kMib);
  EXPECT_EQ(heap->untouched_bytes(), std::nullopt);
  ASSERT_EQ(heap->allocate(4 * kMib), block);
  EXPECT_EQ(heap->untouched_bytes(), 0);
  EXPECT_EQ(heap->kept_bytes(), 2 * kMib);
}

}  // namespace
}  // namespace spillway
