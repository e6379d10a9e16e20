// Streams the parts of a checkpoint into the store, once nothing but a drive can stop that.
#pragma once

#include "engine/checkpoint/parts.h"

namespace spillway::engine {

absl::Status check_has_part(const checkpoint::Folder& folder, const std::string& part);
// An error in place of the parts is shared with the other ranks.
absl::Status load_parts(const checkpoint::Folder& folder,
                        const absl::StatusOr<std::vector<Part>>& parts,
                        const checkpoint::RankGroup& group);

}  // namespace spillway::engine
