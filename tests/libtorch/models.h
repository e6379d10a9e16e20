// Small stock models, on the test's device.
// Each makes its own batch from LibTorch's generator and returns the loss.
#pragma once

#include <torch/nn.h>

#include "tests/libtorch/test_device.h"

namespace spillway::testing {

namespace nn = torch::nn;

// Made on the CPU and then moved, so that a seed gives the same values everywhere.
using Sizes = c10::IntArrayRef;
inline torch::Tensor randn(Sizes sizes) { return here(torch::randn(sizes)); }
inline torch::Tensor randint(int64_t high, Sizes sizes) {
  return here(torch::randint(high, sizes));
}
inline torch::Tensor ones(Sizes sizes, torch::Dtype dtype = torch::kFloat) {
  return here(torch::ones(sizes, dtype));
}
inline torch::Tensor zeros(Sizes sizes, torch::Dtype dtype = torch::kFloat) {
  return here(torch::zeros(sizes, dtype));
}

struct Model : nn::Module {
  virtual torch::Tensor loss() = 0;
};

// With dropout, and a head that is tied to the embedding.
struct Transformer : Model {
  nn::Embedding embed = register_module("embed", nn::Embedding(50, 32));
  nn::TransformerEncoder encoder = register_module(
      "encoder", nn::TransformerEncoder(nn::TransformerEncoderOptions(
                     nn::TransformerEncoderLayerOptions(32, 4).dim_feedforward(64), 3)));

  Transformer() { to(test_device()); }
  torch::Tensor loss() override {
    const auto tokens = randint(50, {9, 4});
    const auto logits = torch::linear(encoder(embed(tokens)), embed->weight) / 8;
    return torch::cross_entropy_loss(logits.flatten(0, 1), tokens.roll(1, 0).flatten());
  }
};

// With batch norm, and one weight in channels-last order.
struct ConvNet : Model {
  nn::Sequential layers = register_module(
      "layers",
      nn::Sequential(nn::Conv2d(nn::Conv2dOptions(3, 16, 3).bias(false)), nn::BatchNorm2d(16),
                     nn::SiLU(), nn::Conv2d(16, 32, 3), nn::Tanh(), nn::AvgPool2d(2), nn::Flatten(),
                     nn::Linear(128, 96), nn::Tanh(), nn::Linear(96, 10)));

  ConvNet() {
    const auto& weight = layers[3]->as<nn::Conv2d>()->weight;
    weight.set_data(weight.contiguous(c10::MemoryFormat::ChannelsLast));
    to(test_device());
  }
  torch::Tensor loss() override {
    const auto images = randn({6, 3, 8, 8});
    return torch::cross_entropy_loss(layers->forward(images), randint(10, {6}));
  }
};

struct Recurrent : Model {
  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(24, 32).num_layers(2)));
  nn::GRU gru = register_module("gru", nn::GRU(32, 32));
  nn::Linear head = register_module("head", nn::Linear(32, 24));

  explicit Recurrent(bool place = true) {
    if (place) to(test_device());
  }
  torch::Tensor loss() override {
    const auto x = randn({7, 3, 24});
    return torch::mse_loss(head(std::get<0>(gru(std::get<0>(lstm(x))))), x.roll(1, 0));
  }
};

// Little state and large activations: each layer saves one tensor of `rows` times `width`.
struct Deep : Model {
  nn::Sequential layers = register_module("layers", nn::Sequential());
  int64_t rows = 64;

  explicit Deep(int depth, int64_t width = 64) {
    for (int i = 0; i < depth; ++i)
      layers->extend(*nn::Sequential(nn::Linear(width, width), nn::Tanh()));
    to(test_device());
  }
  torch::Tensor loss() override {
    return layers->forward(randn({rows, layers->parameters()[0].size(0)})).square().mean();
  }
};

// Equal layers, for tests that use them in their own way.
struct Stack : Model {
  static constexpr int64_t kWidth = 64;
  std::vector<nn::Linear> layers;

  explicit Stack(int depth = 8) {
    for (int i = 0; i < depth; ++i) {
      layers.push_back(register_module("fc" + std::to_string(i), nn::Linear(kWidth, kWidth)));
    }
    to(test_device());
  }
  torch::Tensor batch() const { return randn({5, kWidth}).to(layers[0]->weight.dtype()); }
  torch::Tensor forward(torch::Tensor x) {
    for (auto& layer : layers) x = x + torch::tanh(layer(x));
    return x;
  }
  torch::Tensor loss() override { return forward(batch()).square().mean(); }
};

}  // namespace spillway::testing
