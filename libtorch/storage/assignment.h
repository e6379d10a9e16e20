// Keeps a tensor managed, with its masters, when it is given other memory.
#pragma once

#include <ATen/core/Tensor.h>

namespace spillway::libtorch {

// Just before `tensor.set_data(values)` or `tensor.set_(values)`. If the tensor is managed, the
// values become so, and the two are aliases afterwards as ever. The tensor itself does not change.
void keep_managed(const at::Tensor& tensor, const at::Tensor& values);

// For a new parameter that takes the place of a managed one.
void manage_in_place_of(const at::Tensor& tensor, const at::Tensor& values);

// Gives a trained 16-bit weight's masters to a managed tensor of the same sizes. Each element keeps
// its master if it has the old value at the next step.
void copy_masters(const at::Tensor& target, const at::Tensor& source);
// The same from all the masters in ordinary memory, in any layout.
void write_masters(const at::Tensor& target, const at::Tensor& masters);

}  // namespace spillway::libtorch
