#include "tier/host/windows.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <unordered_map>

namespace spillway::tier {
namespace {

// How many frames of each use a placement disturbs, worst first, so that `<` ranks placements.
struct Cost {
  std::array<int64_t, 3> counts{};

  void add(FrameUse use, int64_t times) {
    if (use != FrameUse::kFree) counts[3 - static_cast<size_t>(use)] += times;
  }
  FrameUse worst() const {
    if (counts[0] > 0) return FrameUse::kHeld;
    if (counts[1] > 0) return FrameUse::kBusy;
    return counts[2] > 0 ? FrameUse::kMovable : FrameUse::kFree;
  }
};

// Places runs one after another, each in the cheapest window that earlier ones left.
class Planner {
 public:
  Planner(std::span<const FrameUse> frames, size_t runs) : frames_(frames), taken_(frames.size()) {
    plan.starts.resize(runs);
  }

  Frame place(std::span<const Frame> run) {
    const Frame length = std::ssize(run);
    // A chunk must move unless the window starts where it puts that chunk in its present frame.
    Cost cost;
    std::unordered_map<Frame, Cost> saved_at;  // abseil's crashes when unwound from bad_alloc
    for (Frame i = 0; i < length; ++i) {
      if (run[i] == kNoFrame) continue;
      cost.add(frames_[run[i]], 1);
      saved_at[run[i] - i].add(frames_[run[i]], 2);
    }

    Cost best;
    best.add(FrameUse::kHeld, 1);
    Frame best_start = kNoFrame;
    for (Frame last = 0; last < std::ssize(frames_); ++last) {
      cover(cost, last, 1);
      const Frame start = last + 1 - length;
      if (start < 0) continue;
      Cost here = cost;
      if (const auto saved = saved_at.find(start); saved != saved_at.end()) {
        for (size_t i = 0; i < here.counts.size(); ++i) here.counts[i] -= saved->second.counts[i];
      }
      if (here.counts < best.counts) best = here, best_start = start;
      cover(cost, start, -1);
    }
    plan.obstacle = std::max(plan.obstacle, best.worst());
    if (best_start != kNoFrame) std::fill_n(taken_.begin() + best_start, length, true);
    return best_start;
  }

  WindowPlan plan;

 private:
  void cover(Cost& cost, Frame frame, int64_t times) const {
    cost.add(frames_[frame], times);
    if (taken_[frame]) cost.add(FrameUse::kHeld, times);
  }

  std::span<const FrameUse> frames_;
  std::vector<bool> taken_;
};

}  // namespace

WindowPlan plan_windows(std::span<const FrameUse> frames,
                        std::span<const std::vector<Frame>> runs) {
  // A run with a held chunk has only one possible window, so it chooses first.
  const auto anchored = [&](size_t run) {
    return std::ranges::any_of(runs[run], [&](Frame frame) {
      return frame != kNoFrame && frames[frame] == FrameUse::kHeld;
    });
  };
  std::vector<size_t> order(runs.size());
  std::iota(order.begin(), order.end(), 0);
  const auto loose = std::partition(order.begin(), order.end(), anchored);
  std::sort(loose, order.end(),
            [&](size_t a, size_t b) { return runs[a].size() > runs[b].size(); });

  Planner apart(frames, runs.size());
  for (const size_t run : order) apart.plan.starts[run] = apart.place(runs[run]);
  if (apart.plan.obstacle != FrameUse::kHeld || order.end() - loose < 2) return apart.plan;

  // One run's cheapest window left no room for another. End to end they waste nothing.
  Planner together(frames, runs.size());
  for (auto run = order.begin(); run != loose; ++run) {
    together.plan.starts[*run] = together.place(runs[*run]);
  }
  std::vector<Frame> joined;
  for (auto run = loose; run != order.end(); ++run) {
    joined.insert(joined.end(), runs[*run].begin(), runs[*run].end());
  }
  Frame start = together.place(joined);
  for (auto run = loose; run != order.end(); ++run) {
    together.plan.starts[*run] = start;
    start += std::ssize(runs[*run]);
  }
  return together.plan;
}

}  // namespace spillway::tier
