#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace spillway::libtorch {

// It connects on the interface that GLOO_SOCKET_IFNAME names, or else on that of the host's name.
c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int ranks, std::chrono::milliseconds timeout);

}  // namespace spillway::libtorch
