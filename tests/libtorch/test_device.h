// Where the tests' tensors live. Each test program links one definition.
#pragma once

#include <ATen/core/Tensor.h>

namespace spillway::testing {

// Nothing if the program is for a GPU and there is none.
std::optional<c10::Device> find_test_device();

inline c10::Device test_device() { return find_test_device().value(); }
inline at::Tensor here(const at::Tensor& tensor) { return tensor.to(test_device()); }

}  // namespace spillway::testing
