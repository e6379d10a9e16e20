// Stands between LibTorch's dispatcher and its kernels, and leases what each operation touches.
#pragma once

namespace spillway::libtorch {

// Does nothing after the first time. Throws if something else has taken the dispatch key.
void install_interceptor();

// Whether this thread is within an operation that autocast runs on managed tensors.
bool is_in_autocast();

}  // namespace spillway::libtorch
