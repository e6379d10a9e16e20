// What tests need of a device beyond the seam. Each back end has one file that defines these.
#pragma once

#include <chrono>
#include <string>

#include "spillway/types.h"

namespace spillway::testing::back_end {

// The last device, so that nothing relies on the first.
int device_index();
// Puts work on the stream that takes this long.
void dawdle(DeviceStream stream, std::chrono::milliseconds duration);
void finish(DeviceStream stream);
// The rules that have been broken since the last call. Real hardware cannot tell.
std::string take_violations();

}  // namespace spillway::testing::back_end
