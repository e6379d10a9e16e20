// Rehearses steps, and measures what they need.
#pragma once

#include "engine/step.h"

namespace spillway::engine {

// The core is idle and rehearsing.
absl::StatusOr<Plan> make_plan(Core& core, std::span<const std::function<absl::Status()>> steps,
                               AddUp add_up);

}  // namespace spillway::engine
