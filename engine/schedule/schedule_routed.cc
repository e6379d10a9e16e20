// The part of Schedule for tensors whose parts a router chooses.
//
// The record has one use for each visit of such a tensor, and nothing is fetched for it. Its parts
// are ranked by how often they are chosen.

#include "engine/schedule/schedule.h"

namespace spillway::engine {

void Schedule::route(TensorId tensor, uint64_t part_bytes, uint64_t parts) {
  const MutexLock lock(mutex_);
  if (const auto known = routed_.find(tensor); known != routed_.end()) {
    if (known->second.routing.part_bytes == part_bytes) return;
    routed_.erase(known);
  }
  forget_between(symbol_of({tensor}), symbol_of({tensor}) + kSymbolsPerTensor);
  routed_.try_emplace(tensor, Routed{Routing(part_bytes, parts)});
}

std::optional<Schedule::Next> Schedule::use_routed(UseKey key, const Use& use) {
  const auto found = key.gradient ? routed_.end() : routed_.find(key.tensor);
  if (found == routed_.end()) return std::nullopt;
  Routed& routed = found->second;
  Routing& routing = routed.routing;
  const tier::Extent& extent = use.extent;
  if (!routing.is_within_a_part(extent.offset_bytes, extent.bytes)) return std::nullopt;

  // Within a block, each micro-batch goes through the parts again.
  if (routing.is_visited() && !in_block_ && !routing.follows(extent.offset_bytes)) end_visits();
  Known& known = known_[symbol_of(key)];
  if (!routing.is_visited()) {
    known = {};
    record(symbol_of(key), {}, known);
    routing.begin_visit(now());
    visited_.push_back(key.tensor);
  }
  routed.buffer = extent.buffer;
  routed.on_device = use.on_device != nullptr;
  latest_next_use_ = known.next_use;
  const Tick next_use = routing.next_use(routing.note_use(extent.offset_bytes), known.next_use);
  const Next next{next_use, in_block_ ? now() : next_use};
  const tier::Outlook outlook = take_outlook(use, next.rank);
  store_.expect(extent, use.on_device ? next.use : next.rank);
  fetch_ahead(outlook);
  return next;
}

// A part that has been passed over is no more likely to be chosen, so all get their ranks anew.
void Schedule::end_visits() {
  for (const TensorId tensor : std::exchange(visited_, {})) {
    const auto found = routed_.find(tensor);
    if (found == routed_.end()) continue;
    auto& [routing, weak_buffer, on_device] = found->second;
    routing.end_visit();
    const BufferPtr buffer = weak_buffer.lock();
    const bool on_host = buffer && store_.spilling();
    if (!on_host && !on_device) continue;
    const Tick next_visit = std::max(known_[symbol_of({tensor})].next_use, now());
    // Neighbours may share a chunk, and the one that comes last gives that its rank.
    for (const size_t part : routing.chosen_parts()) {
      const Tick next_use = routing.next_use(part, next_visit);
      const uint64_t offset_bytes = part * routing.part_bytes;
      if (on_host) store_.expect({buffer, offset_bytes, routing.part_bytes}, next_use);
      if (on_device)
        device_.get()->replicas.expect({tensor, offset_bytes, routing.part_bytes}, now(), next_use);
    }
  }
}

}  // namespace spillway::engine
