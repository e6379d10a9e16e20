// The model of the reference workload. reference_model.py is its twin: from one seed both make the
// same weights, so they must construct their layers in the same order.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <memory>

namespace reference {

inline constexpr int64_t kVocabulary = 256;
inline constexpr int64_t kSequenceTokens = 256;
inline constexpr int64_t kHeadWidth = 64;

inline torch::nn::LayerNorm layer_norm(int64_t width) {
  return torch::nn::LayerNorm(torch::nn::LayerNormOptions({width}));
}

class Layer : public torch::nn::Module {
 public:
  explicit Layer(int64_t width)
      : attention_norm_(register_module("attention_norm", layer_norm(width))),
        mlp_norm_(register_module("mlp_norm", layer_norm(width))),
        qkv_(register_module("qkv", torch::nn::Linear(width, 3 * width))),
        mix_(register_module("mix", torch::nn::Linear(width, width))),
        expand_(register_module("expand", torch::nn::Linear(width, 4 * width))),
        contract_(register_module("contract", torch::nn::Linear(4 * width, width))) {}

  torch::Tensor forward(torch::Tensor x) {
    const torch::Tensor packed =
        qkv_(attention_norm_(x)).view({x.size(0), x.size(1), 3, -1, kHeadWidth});
    const auto qkv = packed.permute({2, 0, 3, 1, 4}).unbind();
    const torch::Tensor heads = torch::scaled_dot_product_attention(
        qkv[0], qkv[1], qkv[2], /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true);
    x = x + mix_(heads.transpose(1, 2).reshape_as(x));
    return x + contract_(torch::gelu(expand_(mlp_norm_(x))));
  }

 private:
  torch::nn::LayerNorm attention_norm_, mlp_norm_;
  torch::nn::Linear qkv_, mix_, expand_, contract_;
};

class Model : public torch::nn::Module {
 public:
  Model(int64_t layers, int64_t width) {
    embedding_ = register_module("embedding", torch::nn::Embedding(kVocabulary, width));
    register_module("layers", layers_);
    for (int64_t i = 0; i < layers; ++i) layers_->push_back(std::make_shared<Layer>(width));
    norm_ = register_module("norm", layer_norm(width));
    head_ = register_module(
        "head", torch::nn::Linear(torch::nn::LinearOptions(width, kVocabulary).bias(false)));
  }

  // The loss of predicting each token of a [sequences, tokens] batch from those before it.
  torch::Tensor forward(const torch::Tensor& batch) {
    torch::Tensor x = embedding_(batch.slice(1, 0, -1));
    for (const auto& layer : *layers_) x = layer->as<Layer>()->forward(x);
    const torch::Tensor logits = head_(norm_(x)).view({-1, kVocabulary});
    return torch::cross_entropy_loss(logits.to(torch::kFloat32), batch.slice(1, 1).flatten());
  }

 private:
  torch::nn::Embedding embedding_ = nullptr;
  torch::nn::ModuleList layers_;
  torch::nn::LayerNorm norm_ = nullptr;
  torch::nn::Linear head_ = nullptr;
};

}  // namespace reference
