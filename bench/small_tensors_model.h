// A model whose step is nearly all bookkeeping: many tensors, each with next to no arithmetic.
#pragma once

#include <torch/nn/module.h>

#include <string>
#include <vector>

namespace reference {

class SmallTensors : public torch::nn::Module {
 public:
  static constexpr int64_t kElements = 256;

  explicit SmallTensors(int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      rows_.push_back(register_parameter("row" + std::to_string(i),
                                         torch::randn({kElements}, torch::kBFloat16) / 16));
    }
  }

  // Each tensor learns to be orthogonal to the first tokens of the batch.
  torch::Tensor forward(const torch::Tensor& batch) {
    const torch::Tensor input = batch[0].slice(0, 0, kElements).to(torch::kBFloat16) / kElements;
    std::vector<torch::Tensor> products;
    products.reserve(rows_.size());
    for (const torch::Tensor& row : rows_) products.push_back(row.dot(input));
    return torch::stack(products).to(torch::kFloat32).square().mean();
  }

 private:
  std::vector<torch::Tensor> rows_;
};

}  // namespace reference
