// What needs the headers of LibTorch's NCCL back end. The implementation is chosen by which file is
// linked.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace spillway::libtorch {

// A copy of the options of an NCCL back end, or null if Spillway was built without NCCL's header.
c10::intrusive_ptr<c10d::Backend::Options> copy_nccl_options(c10d::Backend& nccl);

}  // namespace spillway::libtorch
