// Chunks or replicas, ranked by how long they can be spared. Not thread-safe.
#pragma once

#include <absl/container/btree_set.h>

#include <tuple>

#include "tier/host/chunk.h"
#include "tier/host/ledger.h"

namespace spillway::tier {

// A use that is long overdue was predicted wrongly, and counts like one that is as far ahead.
constexpr Tick distance(Tick next_use, Tick now) {
  return next_use > now ? next_use - now : now - next_use;
}

// Among items whose next use is unknown or equally far ahead, the highest number leaves first.
template <typename Item>
int64_t tie_break(const Item& /*item*/) {
  return 0;
}

// Whole tensors leave first, the newest first, since a pass begins with the oldest. Packs and
// activations follow, the oldest first. The newest pack is still being filled, and would be written
// again for each tenant, and backward begins with the newest activation.
inline int64_t tie_break(const Chunk& chunk) {
  const auto serial = static_cast<int64_t>(chunk.serial);
  const bool oldest_first =
      chunk.role == Role::kActivation || is_packed(chunk.smallest_tensor_bytes, chunk.bytes);
  return oldest_first ? -serial : serial;
}

template <typename Item>
class EvictionOrder {
 public:
  // An item's next_use and tie_break must not change while it is in here.
  void insert(Item& item) { items_.emplace(item.next_use, tie_break(item), &item); }
  void erase(Item& item) { items_.erase({item.next_use, tie_break(item), &item}); }

  size_t size() const { return items_.size(); }

  // The item whose use is furthest from `now`, or null.
  Item* furthest(Tick now) const {
    if (items_.empty()) return nullptr;
    Item* const earliest = std::get<Item*>(*items_.begin());
    Item* const latest = std::get<Item*>(*items_.rbegin());
    return distance(earliest->next_use, now) > distance(latest->next_use, now) ? earliest : latest;
  }

 private:
  absl::btree_set<std::tuple<Tick, int64_t, Item*>> items_;
};

}  // namespace spillway::tier
