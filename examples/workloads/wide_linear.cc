// Convolutions with no pooling, flattened into one Linear of 4.1 GB. With its gradient and Adam's
// moments that layer alone is 16 GB.

#include "examples/workloads/model.h"

namespace workloads {
namespace {

struct WideLinear : Model {
  explicit WideLinear(bool full) : side(full ? 256 : 16) {
    const int64_t channels = full ? 64 : 8;
    const int64_t hidden = full ? 256 : 64;
    layers = register_module(
        "layers",
        nn::Sequential(nn::Conv2d(3, channels, 3), nn::ReLU(), nn::Conv2d(channels, channels, 3),
                       nn::ReLU(), nn::Conv2d(channels, channels, 3), nn::ReLU(), nn::Flatten(),
                       nn::Linear(channels * (side - 6) * (side - 6), hidden), nn::ReLU(),
                       nn::Linear(hidden, 32), nn::ReLU(), nn::Linear(32, 2)));
  }

  Tensor loss(int64_t batch, torch::Device device) override {
    const Tensor images = torch::randn({batch, 3, side, side}).to(device);
    return torch::cross_entropy_loss(layers->forward(images),
                                     torch::ones({batch}, torch::kLong).to(device));
  }

  const int64_t side;
  nn::Sequential layers;
};

}  // namespace

Example wide_linear() {
  return {.name = "wide_linear",
          .config = {.host_budget = Bytes::gib(1)},
          .card = Bytes::gib(16),
          .make = &make<WideLinear>};
}

}  // namespace workloads
