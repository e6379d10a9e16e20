// LibTorch's optimizer options as the engine's, and back.
#pragma once

#include <torch/optim/optimizer.h>

#include "spillway/types.h"

namespace spillway::libtorch {

struct TensorGroup {
  std::span<const at::Tensor> parameters;
  RuleOptions options;
};

// It throws if a value is out of range, or if the groups are not all of one rule.
std::vector<TensorGroup> translate(const std::vector<torch::optim::OptimizerParamGroup>& groups);

std::unique_ptr<torch::optim::OptimizerOptions> make_options(const RuleOptions& options);
// Users keep references to a group's options, so this changes them in place. It does nothing if
// they are another optimizer's.
void set_options(torch::optim::OptimizerOptions& target,
                 const torch::optim::OptimizerOptions& values);

}  // namespace spillway::libtorch
