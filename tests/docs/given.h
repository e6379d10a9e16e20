// What the manual's C++ samples take for granted. They are compiled against it, and never linked.
#pragma once

#include <spillway/libtorch.h>
#include <torch/nn/modules/embedding.h>
#include <torch/optim/rmsprop.h>

#include <iostream>

struct Batch {};
struct Net : torch::nn::Module {
  torch::Tensor forward(const Batch& batch);
  torch::Tensor forward(const torch::Tensor& input);
  torch::nn::Embedding embedding{nullptr};
};

extern std::shared_ptr<Net> model, ema, block;
extern spillway::Config config;
extern spillway::Offload offload;
extern spillway::AdamW optimizer;
extern torch::optim::LRScheduler& scheduler;
extern std::vector<Batch> batches;
extern Batch largest_batch;
extern torch::Tensor x, loss;
extern int step;
extern double scale;
void train(const std::shared_ptr<Net>& net, spillway::Optimizer& its_optimizer);

extern spillway::Engine engine;
extern spillway::Parameter layer;
extern void* stream;
extern float* gradient;
extern std::span<const std::byte> gradient_bytes;
void kernel(const float* weights, float* out);
void check(const absl::Status& status);
template <typename T>
T check(absl::StatusOr<T> result);
