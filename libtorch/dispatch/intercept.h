// Stands between LibTorch's dispatcher and its kernels, and leases what each operation touches.
#pragma once

namespace spillway::libtorch {

// Does nothing after the first time. Throws if something else has taken the dispatch key.
void install_interceptor();

}  // namespace spillway::libtorch
