#include "engine/schedule/routing.h"

#include <algorithm>
#include <utility>

namespace spillway::engine {
namespace {

// A router's habits are those of about so many visits.
constexpr double kRemembered = 128;
constexpr double kFade = 1 - 1 / kRemembered;

}  // namespace

void Routing::begin_visit(Tick now) {
  const auto ticks = static_cast<double>(now - std::exchange(last_visit_, now));
  if (serial_ > 0) ticks_between_ += (ticks - ticks_between_) / visits_;
  ++serial_;
  visits_ = visits_ * kFade + 1;
  for (Chosen& part : chosen_) part.visits *= kFade;
  is_visited_ = true;
}

size_t Routing::note_use(uint64_t offset_bytes) {
  last_offset_bytes_ = offset_bytes;
  const size_t part = offset_bytes / part_bytes;
  if (std::exchange(chosen_[part].last_visit, serial_) != serial_) chosen_[part].visits += 1;
  return part;
}

// A part that one visit in n chooses is passed over n - 1 times, however long it has waited.
Tick Routing::next_use(size_t part, Tick next_visit) const {
  const double passed_over = visits_ / std::max(chosen_[part].visits, 1 / kRemembered) - 1;
  return next_visit + static_cast<Tick>(std::max(passed_over, 0.0) * ticks_between_);
}

std::vector<size_t> Routing::chosen_parts() const {
  std::vector<size_t> parts;
  for (size_t part = 0; part < chosen_.size(); ++part) {
    if (chosen_[part].last_visit > 0) parts.push_back(part);
  }
  std::ranges::sort(parts, {}, [&](size_t part) { return chosen_[part].visits; });
  return parts;
}

}  // namespace spillway::engine
