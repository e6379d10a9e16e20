// A transformer of BERT-base's size on batches whose length swings from 16 to 1024. Memory swings
// with it, from almost nothing to 10 GB of activations, and one limit caps the process throughout.

#include "examples/workloads/model.h"

namespace workloads {
namespace {

struct VariableLength : Model {
  static constexpr int64_t kBatch = 4;

  explicit VariableLength(bool full) {
    const int64_t width = full ? 768 : 32;
    words = register_module("words", nn::Embedding(full ? 30'522 : 500, width));
    places = register_module("places", nn::Embedding(1024, width));
    const auto layer = nn::TransformerEncoderLayerOptions(width, full ? 12 : 2)
                           .dim_feedforward(4 * width)
                           .activation(torch::kGELU);
    encoder = register_module(
        "encoder", nn::TransformerEncoder(nn::TransformerEncoderOptions(layer, full ? 12 : 2)));
    head = register_module("head", nn::Linear(width, 2));
  }

  Tensor loss(int64_t length, torch::Device device) override {
    const Tensor tokens = torch::randint(words->weight.size(0), {length, kBatch}).to(device);
    const Tensor states =
        encoder(words(tokens) + places(torch::arange(length).to(device)).unsqueeze(1));
    return torch::cross_entropy_loss(head(states.mean(0)),
                                     torch::ones({kBatch}, torch::kLong).to(device));
  }

  nn::Embedding words{nullptr};
  nn::Embedding places{nullptr};
  nn::TransformerEncoder encoder{nullptr};
  nn::Linear head{nullptr};
};

}  // namespace

Example variable_length() {
  return {.name = "variable_length",
          .config = {.host_limit = Bytes::gib(3)},
          .card = Bytes::gib(24),
          .smallest = 16,
          .largest = 1024,
          .make = &make<VariableLength>};
}

}  // namespace workloads
