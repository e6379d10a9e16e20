// Between managed tensors and those with memory of their own.
#pragma once

#include <ATen/core/Tensor.h>

namespace spillway::libtorch {

// A copy on the CPU that has a data pointer, however large it is and even while building.
at::Tensor ordinary_copy(const at::Tensor& tensor);

// For a tensor that has just been read. If its memory is borrowed, as from a mapped file, the pages
// leave the process, so that reading a file does not end with all of it resident.
void page_out_if_borrowed(const at::Tensor& tensor);

}  // namespace spillway::libtorch
