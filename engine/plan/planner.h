// Rehearses steps, and measures what they need.
#pragma once

#include "engine/access/group.h"
#include "engine/train/pipeline.h"
#include "engine/train/turn.h"

namespace spillway::engine {

using TrialStep = std::function<absl::Status()>;

// The caller has the turn, and no update is in flight.
absl::StatusOr<Plan> make_plan(tier::TensorStore& store, const tier::OptionalDevice& device,
                               Logs& logs, Pipeline& pipeline, Group& group, Turns& turns,
                               std::span<const TrialStep> steps);

}  // namespace spillway::engine
