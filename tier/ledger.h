// Counts the chunks that exist or are announced, and says what each tier must hold.
#pragma once

#include <algorithm>

#include "spillway/config.h"

namespace spillway::tier {

struct Ledger {
  PerRole<uint64_t> existing;
  // What a role will have at its fullest. Gradients come and go, but their room is reserved early.
  PerRole<uint64_t> announced;

  // The chunks whose lowest tier is `tier`.
  uint64_t bound_for(Tier tier, const Thresholds& thresholds) const {
    uint64_t total = 0;
    for (const Role role : kRoles) {
      if (thresholds.lowest_tier[role] == tier) total += std::max(existing[role], announced[role]);
    }
    return total;
  }

  // No disk is needed while the frames hold everything. Beyond that, each chunk that may spill has
  // a slot of its own, so that a clean chunk can be dropped without a write.
  uint64_t slots_needed(uint64_t frames, const Thresholds& thresholds) const {
    const uint64_t spillable = bound_for(Tier::kDisk, thresholds);
    return spillable + bound_for(Tier::kHost, thresholds) > frames ? spillable : 0;
  }
};

}  // namespace spillway::tier
