// How a thread waits for another one that may run the user's code.
#pragma once

#include <absl/functional/function_ref.h>

namespace spillway::libtorch {

// Python replaces it with one that lets go of the GIL while `blocked` runs.
inline void (*wait_for_other_thread)(absl::FunctionRef<void()>) =
    [](absl::FunctionRef<void()> blocked) { blocked(); };

}  // namespace spillway::libtorch
