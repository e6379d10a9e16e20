// An LSTM over large frames. Its first input weight is 3.1 GB, three times the budget, so the
// projection runs in tiles and that weight's gradient never exists whole.

#include "examples/workloads/model.h"

namespace workloads {
namespace {

struct ConvLstm : Model {
  explicit ConvLstm(bool full)
      : height(full ? 4096 : 256),
        width(full ? 1024 : 64),
        lstm(register_module(
            "lstm", nn::LSTM(nn::LSTMOptions(8 * (height / 16) * (width / 16), full ? 1500 : 24)
                                 .num_layers(2)))) {}

  Tensor loss(int64_t frames, torch::Device device) override {
    const Tensor video = torch::randn({frames, 1, height, width}).to(device);
    const Tensor states = std::get<0>(lstm(pool(conv(video)).view({frames, 1, -1})));
    return torch::mse_loss(states, torch::full_like(states, 0.25));
  }

  const int64_t height;
  const int64_t width;
  nn::Conv2d conv = register_module("conv", nn::Conv2d(nn::Conv2dOptions(1, 8, 4).stride(4)));
  nn::MaxPool2d pool{4};
  nn::LSTM lstm;
};

}  // namespace

Example conv_lstm() {
  return {.name = "conv_lstm",
          .config = {.host_budget = Bytes::gib(1)},
          .card = Bytes::gib(12),
          .smallest = 4,
          .largest = 4,
          .make = &make<ConvLstm>};
}

}  // namespace workloads
