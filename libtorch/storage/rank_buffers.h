// Gives the ranks' own buffers the values of rank 0, as DistributedDataParallel does.
#pragma once

#include <torch/ordered_dict.h>

#include "libtorch/storage/runtime.h"

namespace spillway::libtorch {

using NamedBuffers = torch::OrderedDict<std::string, at::Tensor>;

// All ranks call it together. A buffer stays as it is unless rank 0 has one of that name and size.
void broadcast_buffers(Runtime& runtime, const NamedBuffers& named);

}  // namespace spillway::libtorch
