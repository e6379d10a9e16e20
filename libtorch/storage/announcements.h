// The few lines with which a run says what it will do. Only the first rank prints them.
#pragma once

#include "libtorch/storage/runtime.h"

namespace spillway::libtorch {

// The budgets that it has chosen, and where it spills.
void announce_start(const Runtime& runtime);
void announce_device(const Runtime& runtime);
// For a fused optimizer's first step.
void announce_step(const Runtime& runtime, std::span<const RuleGroup> groups);
// Once an optimizer has taken a step with its own code, and so has made its state.
void announce_own_step(const Runtime& runtime, const std::string& optimizer);

}  // namespace spillway::libtorch
