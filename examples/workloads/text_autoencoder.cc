// A convolutional autoencoder of sentences, whose two halves share one frozen embedding. A batch of
// 64 has 7.7 GB of logits, so the loss is taken in slices that backward computes again.

#include "examples/workloads/model.h"
#include "spillway/recompute.h"

namespace workloads {
namespace {

struct TextAutoencoder : Model {
  static constexpr int64_t kPositions = 60;
  static constexpr int64_t kSlicePositions = 240;

  explicit TextAutoencoder(bool full) {
    const int64_t width = full ? 300 : 12;
    const int64_t code = full ? 500 : 20;
    words = register_module("words", nn::Embedding(full ? 500'000 : 2000, width));
    words->weight.set_requires_grad(false);
    const auto down = [](int64_t in, int64_t out) {
      return nn::Conv1d(nn::Conv1dOptions(in, out, 5).stride(2));
    };
    const auto up = [](int64_t in, int64_t out) {
      return nn::ConvTranspose1d(
          nn::ConvTranspose1dOptions(in, out, 5).stride(2).output_padding(1));
    };
    encoder = register_module(
        "encoder", nn::Sequential(down(width, width), nn::ReLU(), down(width, 2 * width),
                                  nn::ReLU(), nn::Conv1d(2 * width, code, 12), nn::Tanh()));
    decoder = register_module("decoder",
                              nn::Sequential(nn::ConvTranspose1d(code, 2 * width, 12), nn::ReLU(),
                                             up(2 * width, width), nn::ReLU(), up(width, width)));
  }

  Tensor loss(int64_t batch, torch::Device device) override {
    const Tensor tokens = torch::randint(words->weight.size(0), {batch, kPositions}).to(device);
    const Tensor decoded = decoder->forward(encoder->forward(words(tokens).transpose(1, 2)));
    const auto guesses = decoded.transpose(1, 2).flatten(0, 1).split(kSlicePositions);
    const auto targets = tokens.flatten().split(kSlicePositions);

    const auto slice_loss = [this](const Tensor& guess, const Tensor& target) {
      return torch::cross_entropy_loss(torch::linear(guess, words->weight), target, {},
                                       at::Reduction::Sum);
    };
    std::vector<Tensor> sums;
    sums.reserve(guesses.size());
    for (size_t i = 0; i < guesses.size(); ++i)
      sums.push_back(spillway::recompute(slice_loss, guesses[i], targets[i]));
    return torch::stack(sums).sum() / tokens.numel();
  }

  nn::Embedding words{nullptr};
  nn::Sequential encoder;
  nn::Sequential decoder;
};

}  // namespace

Example text_autoencoder() {
  return {.name = "text_autoencoder",
          .config = {.host_limit = Bytes::gib(4)},
          .card = Bytes::gib(12),
          .smallest = 64,
          .largest = 64,
          .make = &make<TextAutoencoder>};
}

}  // namespace workloads
