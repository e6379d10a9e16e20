#include "libtorch/ranks/nccl.h"

namespace spillway::libtorch {

c10::intrusive_ptr<c10d::Backend::Options> copy_nccl_options(c10d::Backend& /*nccl*/) { return {}; }

}  // namespace spillway::libtorch
