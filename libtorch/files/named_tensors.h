// A module's tensors as files name them.
#pragma once

#include <torch/nn/module.h>

#include "libtorch/storage/managed_storage.h"
#include "spillway/safetensors.h"

namespace spillway::libtorch {

// A tied one has several names.
struct NamedTensor {
  at::Tensor tensor;
  bool is_parameter = false;
  std::vector<std::string> names;
};

// Its parameters and then its buffers, each once.
std::vector<NamedTensor> named_tensors(const torch::nn::Module& module);

// The turns of the Offloads that manage any of them.
Turns turns_for(const std::vector<NamedTensor>& tensors);

// Between LibTorch's dtypes and those of safetensors.
std::optional<c10::ScalarType> scalar_type_of(const std::string& spelling);
// Throws, with the name, for a tensor that safetensors cannot hold as that dtype.
std::string spelling_for(const std::string& name, const at::Tensor& tensor, c10::ScalarType type);

std::vector<uint64_t> shape_in_file(c10::IntArrayRef sizes, c10::ScalarType type);
std::vector<int64_t> sizes_of(const StoredTensor& stored);
// Narrower values are quantized, and mean nothing without their scales.
inline bool is_convertible(c10::ScalarType type) {
  return c10::isFloatingType(type) && c10::elementSize(type) > 1;
}

// A tensor on the CPU for a file to fill. It is managed if `like` is, and shared too if it has come
// for that very one.
at::Tensor make_stand_in(const Layout& layout, c10::ScalarType type, const std::string& name,
                         const at::Tensor& like, bool replaces_it, Role role);

}  // namespace spillway::libtorch
