#define USE_C10D_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "libtorch/ranks/nccl.h"

namespace spillway::libtorch {

c10::intrusive_ptr<c10d::Backend::Options> copy_nccl_options(c10d::Backend& nccl) {
  using Options = c10d::ProcessGroupNCCL::Options;
  return c10::make_intrusive<Options>(static_cast<const Options&>(*nccl.getBackendOptions()));
}

}  // namespace spillway::libtorch
