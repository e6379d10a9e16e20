// The engine's collectives, on PyTorch's process groups.
#pragma once

#include <memory>

#include "spillway/collectives.h"

namespace c10d {
class ProcessGroup;
}  // namespace c10d

namespace spillway::libtorch {

// All ranks call it together. The result has connections of its own, so the group stays the user's.
std::shared_ptr<Collectives> collectives_on(c10d::ProcessGroup& group);

}  // namespace spillway::libtorch
