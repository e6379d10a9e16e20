// GPT-2 in plain LibTorch, without dropout. Nothing here knows of Spillway. Parameters have the
// names and shapes that they have in the `openai-community/gpt2` weights.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/normalization.h>

#include <memory>

namespace gpt2 {

struct Shape {
  int64_t vocabulary = 0;
  int64_t positions = 0;
  int64_t width = 0;
  int64_t layers = 0;
  int64_t heads = 0;
};

inline constexpr double kInitialDeviation = 0.02;

// A linear layer whose weight is [in, out] as in the published weights, and not [out, in].
class Projection : public torch::nn::Module {
 public:
  Projection(int64_t in, int64_t out)
      : weight_(
            register_parameter("weight", torch::empty({in, out}).normal_(0, kInitialDeviation))),
        bias_(register_parameter("bias", torch::zeros({out}))) {}

  torch::Tensor forward(const torch::Tensor& x) { return torch::addmm(bias_, x, weight_); }

 private:
  torch::Tensor weight_, bias_;
};

class Attention : public torch::nn::Module {
 public:
  explicit Attention(const Shape& shape)
      : heads_(shape.heads),
        qkv_(register_module("c_attn", std::make_shared<Projection>(shape.width, 3 * shape.width))),
        out_(register_module("c_proj", std::make_shared<Projection>(shape.width, shape.width))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    // Each is [1, heads, tokens, head width].
    const auto qkv =
        qkv_->forward(x).view({1, x.size(0), 3, heads_, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const torch::Tensor attended = torch::scaled_dot_product_attention(
        qkv[0], qkv[1], qkv[2], /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true);
    return out_->forward(attended.transpose(1, 2).reshape_as(x));
  }

 private:
  int64_t heads_;
  std::shared_ptr<Projection> qkv_, out_;
};

class Mlp : public torch::nn::Module {
 public:
  explicit Mlp(int64_t width)
      : up_(register_module("c_fc", std::make_shared<Projection>(width, 4 * width))),
        down_(register_module("c_proj", std::make_shared<Projection>(4 * width, width))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    return down_->forward(torch::gelu(up_->forward(x), "tanh"));
  }

 private:
  std::shared_ptr<Projection> up_, down_;
};

inline torch::nn::LayerNorm layer_norm(int64_t width) {
  return torch::nn::LayerNorm(torch::nn::LayerNormOptions({width}));
}

inline torch::nn::Embedding embedding(int64_t rows, int64_t width) {
  return torch::nn::Embedding(
      torch::nn::EmbeddingOptions(rows, width)
          ._weight(torch::empty({rows, width}).normal_(0, kInitialDeviation)));
}

class Block : public torch::nn::Module {
 public:
  explicit Block(const Shape& shape)
      : attention_norm_(register_module("ln_1", layer_norm(shape.width))),
        attention_(register_module("attn", std::make_shared<Attention>(shape))),
        mlp_norm_(register_module("ln_2", layer_norm(shape.width))),
        mlp_(register_module("mlp", std::make_shared<Mlp>(shape.width))) {}

  torch::Tensor forward(torch::Tensor x) {
    x = x + attention_->forward(attention_norm_(x));
    return x + mlp_->forward(mlp_norm_(x));
  }

 private:
  torch::nn::LayerNorm attention_norm_;
  std::shared_ptr<Attention> attention_;
  torch::nn::LayerNorm mlp_norm_;
  std::shared_ptr<Mlp> mlp_;
};

// Works on one sequence at a time: `tokens` has one dimension.
class Model : public torch::nn::Module {
 public:
  explicit Model(const Shape& shape)
      : tokens_(register_module("wte", embedding(shape.vocabulary, shape.width))),
        positions_(register_module("wpe", embedding(shape.positions, shape.width))),
        blocks_(register_module("h", torch::nn::ModuleList())),
        norm_(register_module("ln_f", layer_norm(shape.width))) {
    for (int64_t i = 0; i < shape.layers; ++i) blocks_->push_back(std::make_shared<Block>(shape));
  }

  // The mean cross-entropy of each token but the first, given those before it.
  torch::Tensor loss(const torch::Tensor& tokens) {
    const torch::Tensor logits = head(hidden_states(tokens.slice(0, 0, -1)));
    return torch::cross_entropy_loss(logits.to(torch::kFloat32), tokens.slice(0, 1));
  }

  int64_t likeliest_next_token(const torch::Tensor& tokens) {
    return head(hidden_states(tokens).slice(0, -1)).argmax().item<int64_t>();
  }

 private:
  torch::Tensor hidden_states(const torch::Tensor& tokens) {
    torch::Tensor x = tokens_(tokens) + positions_(torch::arange(tokens.size(0), tokens.device()));
    for (const auto& block : *blocks_) x = block->as<Block>()->forward(x);
    return norm_(x);
  }

  // The head is tied to the token embedding.
  torch::Tensor head(const torch::Tensor& x) { return torch::linear(x, tokens_->weight); }

  torch::nn::Embedding tokens_, positions_;
  torch::nn::ModuleList blocks_;
  torch::nn::LayerNorm norm_;
};

}  // namespace gpt2
