// Lets ranks agree through files, for threads that must keep out of the ranks' collectives.
#pragma once

#include <chrono>

#include "checkpoint/folder.h"

namespace spillway::checkpoint {

// Ranks call it together. The group that it returns leaves its notes in a hidden folder in
// `parent`, until its last copy is destroyed.
//
// A rank waits for the others for `patience`, and ten times as long as it has itself taken since
// its last note. It gives up at once when `check` fails.
absl::StatusOr<RankGroup> agree_through_files(const std::filesystem::path& parent,
                                              const RankGroup& group,
                                              std::chrono::milliseconds patience,
                                              std::function<absl::Status()> check);

}  // namespace spillway::checkpoint
