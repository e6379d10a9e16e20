// A module's tensors as files name them.
#pragma once

#include <torch/nn/module.h>

namespace spillway::libtorch {

// A tied one has several names.
struct NamedTensor {
  at::Tensor tensor;
  bool is_parameter = false;
  std::vector<std::string> names;
};

// Its parameters and then its buffers, each once.
std::vector<NamedTensor> named_tensors(const torch::nn::Module& module);

// Between LibTorch's dtypes and those of safetensors.
std::optional<c10::ScalarType> scalar_type_of(const std::string& spelling);
// Throws, with the name, for a tensor that safetensors cannot hold as that dtype.
std::string spelling_for(const std::string& name, const at::Tensor& tensor, c10::ScalarType type);

inline std::vector<uint64_t> shape_of(const at::Tensor& tensor) {
  return {tensor.sizes().begin(), tensor.sizes().end()};
}

}  // namespace spillway::libtorch
