#include "engine/train/log_length.h"

#include <algorithm>
#include <cmath>

#include "core/config/settings.h"

namespace spillway::engine {

// A segment is one chunk of the narrowest array, as in tier::segment_at.
int longest_log_for(const optim::UpdateRule& rule, const RuleOptions& options, DType weight_dtype,
                    DType gradient_dtype, bool at_offset) {
  const size_t master_bytes = optim::master_bytes(weight_dtype, rule.format);
  const auto arrays = rule.arrays.first(rule.arrays_for(options));
  size_t narrowest =
      master_bytes > 0 ? std::min(master_bytes, size_of(weight_dtype)) : size_of(weight_dtype);
  for (const optim::StateArray& array : arrays) {
    if (array.group_elements == 1) narrowest = std::min(narrowest, array.group_bytes);
  }
  uint64_t chunks =
      (2 * size_of(weight_dtype) + master_bytes + size_of(gradient_dtype)) / narrowest;
  for (const optim::StateArray& array : arrays)
    chunks += divide_up(array.group_bytes, narrowest * array.group_elements);
  if (at_offset) chunks += 2;
  const uint64_t entries =
      minus_or_zero(kWorkingChunks, chunks) * narrowest / size_of(gradient_dtype);
  return static_cast<int>(std::min<uint64_t>(kMaxLogLength, entries + 1));
}

// An update reads the state, half a log of entries, and the base's weights unless it has just been
// folded. What spills anyway becomes an entry or a base for nothing, and what stays is written for
// the log's sake: the gradient unless the update folds, and the weights once in a cycle.
DiskTraffic LogLoad::traffic(int length) const {
  const double folds = 1.0 / length;
  const double stays = 1 - spilled_share;
  return {state_bytes + weight_bytes * (1 - folds * stays) +
              gradient_bytes * ((length - 1) / 2.0 + spilled_share),
          state_bytes * folds + (weight_bytes + gradient_bytes) * spilled_share +
              (length > 1 ? stays * (weight_bytes * folds + gradient_bytes * (1 - folds)) : 0)};
}

int LogLoad::best_length(int longest, const tier::DriveRates& drive, double pass_seconds) const {
  constexpr double kAboutAsFast = 1.025;
  const auto seconds = [&](int length) {
    const auto [read, written] = traffic(length);
    return drive.known() ? std::max(drive.seconds_for(read, written), pass_seconds * passes(length))
                         : read + written;
  };
  double least = HUGE_VAL;
  for (int length = 1; length <= longest; ++length) least = std::min(least, seconds(length));
  int best = 0;
  for (int length = 1; length <= longest; ++length) {
    if (seconds(length) <= kAboutAsFast * least &&
        (best == 0 || traffic(length).written_bytes < traffic(best).written_bytes)) {
      best = length;
    }
  }
  return std::max(best, 1);
}

}  // namespace spillway::engine
