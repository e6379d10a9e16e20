// Offload::plan: the engine's dry run, with everything that LibTorch holds put back afterwards.
#pragma once

#include "libtorch/storage/runtime.h"

namespace spillway::libtorch {

Plan dry_run(Runtime& runtime, std::span<const std::function<void()>> steps);

}  // namespace spillway::libtorch
