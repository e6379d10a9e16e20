// Decides which adjacent frames each range of a lease gets.
#pragma once

#include <span>
#include <vector>

#include "tier/host/chunk.h"

namespace spillway::tier {

enum class FrameUse : uint8_t {
  kFree,
  kMovable,
  kBusy,  // fixed for a moment, by a transfer or a piece of an update
  kHeld,  // fixed until a caller ends a lease
};

struct WindowPlan {
  // The worst thing in the way. Up to kMovable, the plan can be carried out now.
  FrameUse obstacle = FrameUse::kFree;
  std::vector<Frame> starts;  // one for each run
};

// Each run lists where its chunks are now, or kNoFrame. Finds disjoint windows that need few
// copies. If nothing is held or busy and the runs fit in the arena at all, it finds some.
WindowPlan plan_windows(std::span<const FrameUse> frames, std::span<const std::vector<Frame>> runs);

}  // namespace spillway::tier
