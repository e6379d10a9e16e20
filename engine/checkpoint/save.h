// Streams the parts of a checkpoint out of the store.
#pragma once

#include "engine/checkpoint/parts.h"

namespace spillway::engine {

// An error in place of the parts is shared with the other ranks. kAborted means that another thread
// has written one of the tensors meanwhile.
absl::Status save_parts(const std::filesystem::path& path,
                        const absl::StatusOr<std::vector<Part>>& parts,
                        const checkpoint::RankGroup& group);

}  // namespace spillway::engine
