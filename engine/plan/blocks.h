// Cuts the passes of a micro-batch into blocks. Plain arithmetic.
#pragma once

#include <span>

#include "spillway/interleaving.h"

namespace spillway::engine {

struct Blocks {
  size_t count = 0;
  std::vector<Interleaving::Stop> stops;
  // The most that a micro-batch keeps alive between two blocks.
  uint64_t live_bytes = 0;
  // The share of all bytes that are in blocks too large to stay, which each micro-batch fetches.
  double repeated_share = 0;
};

// A block should have no more than `room_bytes` of weights and gradients. Its end is the first
// point within that reach which keeps about as little alive as any. No point that is closed, or has
// more than `most_live_bytes`, becomes a stop, however large that makes a block.
Blocks find_blocks(std::span<const MicroBatchProfile::Point> points, uint64_t room_bytes,
                   uint64_t most_live_bytes);

}  // namespace spillway::engine
