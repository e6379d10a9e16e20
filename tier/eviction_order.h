// Chunks ranked by how long they can be spared. Not thread-safe.
#pragma once

#include <absl/container/btree_set.h>

#include <utility>

#include "tier/chunk.h"

namespace spillway::tier {

// A use that is long overdue was predicted wrongly, and counts like one that is as far ahead.
constexpr Tick distance(Tick next_use, Tick now) {
  return next_use > now ? next_use - now : now - next_use;
}

class EvictionOrder {
 public:
  // A chunk's next_use must not change while it is in here.
  void insert(Chunk& chunk) { chunks_.emplace(chunk.next_use, &chunk); }
  void erase(Chunk& chunk) { chunks_.erase({chunk.next_use, &chunk}); }

  // The chunk whose use is furthest from `now`, or null.
  Chunk* furthest(Tick now) const {
    if (chunks_.empty()) return nullptr;
    const auto& earliest = *chunks_.begin();
    const auto& latest = *chunks_.rbegin();
    return distance(earliest.first, now) > distance(latest.first, now) ? earliest.second
                                                                       : latest.second;
  }

 private:
  absl::btree_set<std::pair<Tick, Chunk*>> chunks_;
};

}  // namespace spillway::tier
