// Chunks or replicas, ranked by how long they can be spared. Not thread-safe.
#pragma once

#include <absl/container/btree_set.h>

#include <utility>

#include "tier/host/chunk.h"

namespace spillway::tier {

// A use that is long overdue was predicted wrongly, and counts like one that is as far ahead.
constexpr Tick distance(Tick next_use, Tick now) {
  return next_use > now ? next_use - now : now - next_use;
}

template <typename Item>
class EvictionOrder {
 public:
  // An item's next_use must not change while it is in here.
  void insert(Item& item) { items_.emplace(item.next_use, &item); }
  void erase(Item& item) { items_.erase({item.next_use, &item}); }

  size_t size() const { return items_.size(); }

  // The item whose use is furthest from `now`, or null.
  Item* furthest(Tick now) const {
    if (items_.empty()) return nullptr;
    const auto& earliest = *items_.begin();
    const auto& latest = *items_.rbegin();
    return distance(earliest.first, now) > distance(latest.first, now) ? earliest.second
                                                                       : latest.second;
  }

 private:
  absl::btree_set<std::pair<Tick, Item*>> items_;
};

}  // namespace spillway::tier
