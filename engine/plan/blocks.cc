#include "engine/plan/blocks.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>

namespace spillway::engine {
namespace {

// Each turn costs two switches of threads, so a block has at least this share of the room.
constexpr uint64_t kLeastBlockShare = 16;
constexpr uint64_t kEnoughBlockBytes = Bytes::mib(128).count();

struct Block {
  size_t end = 0;
  uint64_t bytes = 0;
};

bool may_stop_at(const MicroBatchProfile::Point& point, uint64_t most_live_bytes) {
  return !point.closed && point.live_bytes <= most_live_bytes;
}

Block block_from(size_t begin, std::span<const MicroBatchProfile::Point> points,
                 uint64_t room_bytes, uint64_t most_live_bytes) {
  const uint64_t least_bytes =
      std::clamp<uint64_t>(room_bytes / kLeastBlockShare, 1, kEnoughBlockBytes);
  absl::flat_hash_set<std::pair<uint64_t, bool>> used;
  std::vector<Block> choices;
  uint64_t bytes = 0;
  uint64_t lowest = most_live_bytes;
  for (size_t at = begin; at < points.size() && (bytes <= room_bytes || choices.empty()); ++at) {
    const MicroBatchProfile::Point& point = points[at];
    if (bytes >= least_bytes && may_stop_at(point, most_live_bytes)) {
      choices.push_back({at, bytes});
      lowest = std::min(lowest, point.live_bytes);
    }
    for (const MicroBatchProfile::Use& use : point.uses)
      bytes += used.emplace(use.weights, use.gradient).second ? use.bytes : 0;
  }
  const auto first = std::ranges::find_if(choices, [&](const Block& each) {
    return points[each.end].live_bytes - lowest <= lowest / 4;
  });
  return first != choices.end() ? *first : Block{points.size(), bytes};
}

// A block that is too large also fetches again what it comes back to.
uint64_t fetched_bytes(std::span<const MicroBatchProfile::Point> block, uint64_t room_bytes) {
  absl::flat_hash_map<std::pair<uint64_t, bool>, uint64_t> fetched_at;
  uint64_t bytes = 0;
  for (const MicroBatchProfile::Point& point : block) {
    for (const MicroBatchProfile::Use& use : point.uses) {
      const auto [last, is_new] = fetched_at.try_emplace({use.weights, use.gradient});
      if (is_new || bytes - last->second > room_bytes) bytes += use.bytes;
      last->second = bytes;
    }
  }
  return bytes;
}

}  // namespace

Blocks find_blocks(std::span<const MicroBatchProfile::Point> points, uint64_t room_bytes,
                   uint64_t most_live_bytes) {
  Blocks blocks;
  uint64_t all_bytes = 0;
  uint64_t repeated_bytes = 0;
  for (size_t begin = 0; begin < points.size(); ++blocks.count) {
    const auto [end, bytes] = block_from(begin, points, room_bytes, most_live_bytes);
    // The room leaves as much again for the next block, which a large one may take.
    const bool fits = bytes <= 2 * room_bytes;
    const uint64_t fetched =
        fits ? bytes : fetched_bytes(points.subspan(begin, end - begin), room_bytes);
    all_bytes += fetched;
    repeated_bytes += fits ? 0 : fetched;
    if (begin > 0) blocks.live_bytes = std::max(blocks.live_bytes, points[begin].live_bytes);
    for (; begin < end; ++begin) {
      if (begin == 0 || may_stop_at(points[begin], most_live_bytes))
        blocks.stops.push_back({points[begin].name, blocks.count, fits});
    }
  }
  blocks.repeated_share =
      static_cast<double>(repeated_bytes) / static_cast<double>(std::max<uint64_t>(all_bytes, 1));
  return blocks;
}

}  // namespace spillway::engine
