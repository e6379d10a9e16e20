// What the examples' models have in common.
#pragma once

#include <torch/nn.h>

#include <filesystem>

#include "examples/workloads/example.h"

namespace workloads {

namespace nn = torch::nn;
using spillway::Bytes;
using torch::Tensor;

struct Model : nn::Module {
  // On a synthetic batch, which is drawn on the CPU so that a seed gives the same one everywhere.
  virtual Tensor loss(int64_t size, torch::Device device) = 0;
  // For a model that starts from weights files. It may put them in `folder` for the moment.
  virtual void load_weights(const std::filesystem::path& /*folder*/) {}
};

template <typename Derived>
std::shared_ptr<Model> make(Scale scale) {
  return std::make_shared<Derived>(scale == Scale::kFull);
}

}  // namespace workloads
