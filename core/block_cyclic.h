// The block-cyclic layout of an array over ranks: each in turn gets a block.
#pragma once

#include <algorithm>
#include <bit>

#include "core/sizes.h"

namespace spillway {

// Every long stretch of the array is divided evenly, so a tile keeps all ranks as busy as the whole
// does. A rank keeps its blocks end to end. The unit is an element or a byte.
struct BlockCyclic {
  static constexpr uint64_t kMaxBlockElements = 1024;

  // A block holds whole groups of compact state, and is at most 1/32 of a shard that has 32 groups.
  static constexpr BlockCyclic of_elements(uint64_t elements, int ranks) {
    return {elements,
            std::clamp<uint64_t>(std::bit_floor(elements / 32 / ranks), 32, kMaxBlockElements),
            ranks};
  }
  static constexpr BlockCyclic whole(uint64_t size) {
    return {size, std::max<uint64_t>(size, 1), 1};
  }

  // Of an array that has `width` bytes for each `group` of elements.
  constexpr BlockCyclic in_bytes(uint64_t width, uint64_t group = 1) const {
    return {divide_up(size, group) * width, block / group * width, ranks};
  }

  constexpr int owner_of(uint64_t at) const { return static_cast<int>(at / block % ranks); }
  // How much of what comes before `at` that rank has.
  constexpr uint64_t before(int rank, uint64_t at) const {
    const uint64_t turn = block * ranks;
    return at / turn * block + std::min(minus_or_zero(at % turn, block * rank), block);
  }
  constexpr uint64_t size_at(int rank) const { return before(rank, size); }
  // Where the unit at `own` of that rank's shard is in the array.
  constexpr uint64_t place_of(int rank, uint64_t own) const {
    return (own / block * ranks + rank) * block + own % block;
  }
  constexpr uint64_t rest_of_block(uint64_t at) const { return block - at % block; }

  // Calls `visit(owner, at, length)` for each stretch that one rank has, in order.
  template <typename Visit>
  void each_run(uint64_t begin, uint64_t end, Visit visit) const {
    for (uint64_t length = 0; begin < end; begin += length) {
      length = std::min(rest_of_block(begin), end - begin);
      visit(owner_of(begin), begin, length);
    }
  }

  uint64_t size = 0;
  uint64_t block = 1;
  int ranks = 1;
};

}  // namespace spillway
