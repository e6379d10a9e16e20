// How a LibTorch tensor is given to a checkpoint.
#pragma once

#include "libtorch/managed_storage.h"
#include "spillway/checkpoint.h"

namespace spillway::libtorch {

// The storage, if the tensor is one stretch of an engine's tensor. A checkpoint then has its
// elements in the order of their memory, and its masters.
ManagedStorage* saved_in_place(const at::Tensor& tensor);
// Any other tensor is copied, through a whole contiguous one on the CPU unless it is that already.
SavedTensor saved_form(const std::string& name, const at::Tensor& tensor);

}  // namespace spillway::libtorch
