// Gives the ranks' own buffers the values of rank 0, as DistributedDataParallel does.
#pragma once

#include <torch/nn/module.h>

#include "libtorch/storage/runtime.h"

namespace spillway::libtorch {

using NamedBuffers = torch::OrderedDict<std::string, at::Tensor>;

// All ranks call it together. A buffer stays as it is unless rank 0 has one of that name, dtype and
// shape.
void broadcast_buffers(Runtime& runtime, const NamedBuffers& named);
// For a module that has just been managed. It does nothing unless it has new parameters, since
// only those are sure to be new on every rank.
void broadcast_new_buffers(Runtime& runtime, const torch::nn::Module& module);

}  // namespace spillway::libtorch
