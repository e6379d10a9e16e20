// Counts the chunks that exist or are announced, and says what each tier must hold.
#pragma once

#include <algorithm>
#include <utility>

#include "core/sizes.h"
#include "spillway/config.h"
#include "tier/host/packer.h"

namespace spillway::tier {

constexpr bool is_packed(uint64_t bytes, uint64_t chunk_bytes) {
  return bytes > 0 && bytes <= chunk_bytes / 2;
}

// The sum over the roles whose lowest tier is `tier`.
inline uint64_t sum_for(Tier tier, const Thresholds& thresholds, const PerRole<uint64_t>& counts) {
  uint64_t total = 0;
  for (const Role role : kRoles) {
    if (thresholds.lowest_tier[role] == tier) total += counts[role];
  }
  return total;
}

// Buffers of one role.
struct Tally {
  // `count` may be negative. Returns the most chunks that all of them can take.
  uint64_t add(uint64_t bytes, int64_t count, uint64_t chunk_bytes) {
    if (is_packed(bytes, chunk_bytes)) {
      packed_bytes += count * static_cast<int64_t>(round_up(bytes, Packer::kAlignment));
    } else {
      chunks += count * static_cast<int64_t>(divide_up(bytes, chunk_bytes));
    }
    // In each of the role's two pools, every pack but one is more than half full.
    return chunks + (packed_bytes == 0 ? 0 : 2 * packed_bytes / chunk_bytes + 2);
  }

  int64_t chunks = 0;
  int64_t packed_bytes = 0;
};

struct Ledger {
  PerRole<uint64_t> existing;
  // What a role will have at its fullest. Gradients come and go, but their room is reserved early.
  PerRole<uint64_t> announced;
  // Those of `existing` that have keepers.
  PerRole<uint64_t> kept;
  // Those of `existing` that the run could do without.
  PerRole<uint64_t> spare;
  // Those of `existing` that are only read from source files, and so need no slot.
  PerRole<uint64_t> in_place;

  Ledger without_spare() const {
    Ledger rest = *this;
    for (const Role role : kRoles) rest.existing[role] -= std::exchange(rest.spare[role], 0);
    return rest;
  }
  uint64_t most_of(Role role) const { return std::max(existing[role], announced[role]); }

  // The chunks whose role has the lowest tier `tier`.
  uint64_t bound_for(Tier tier, const Thresholds& thresholds) const {
    uint64_t total = 0;
    for (const Role role : kRoles) {
      if (thresholds.lowest_tier[role] == tier) total += most_of(role);
    }
    return total;
  }

  uint64_t host_only(const Thresholds& thresholds) const {
    return bound_for(Tier::kHost, thresholds) + sum_for(Tier::kDisk, thresholds, kept);
  }

  // No disk is needed while the frames hold everything. Beyond that, each chunk that may spill has
  // a slot of its own, so that a clean chunk can be dropped without a write.
  uint64_t slots_needed(uint64_t frames, const Thresholds& thresholds) const {
    const uint64_t slots = bound_for(Tier::kDisk, thresholds);
    if (slots + bound_for(Tier::kHost, thresholds) <= frames) return 0;
    return slots - sum_for(Tier::kDisk, thresholds, in_place);
  }
};

}  // namespace spillway::tier
