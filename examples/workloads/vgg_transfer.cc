// VGG-16 and a new head, each loaded from its own weights, all trainable. A batch of 50 saves 4 GB
// for backward. With --keep-graphs it makes its author's mistake, and the memory report names it.

#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "examples/workloads/model.h"
#include "spillway/libtorch.h"

namespace workloads {
namespace {

nn::Sequential vgg16(bool full) {
  const int64_t narrowest = full ? 64 : 2;
  const int64_t hidden = full ? 4096 : 96;
  const auto relu = [] { return nn::ReLU(nn::ReLUOptions(/*inplace=*/true)); };
  nn::Sequential layers;
  int64_t channels = 3;
  for (const auto& [convolutions, factor] : {std::pair(2, 1), {2, 2}, {3, 4}, {3, 8}, {3, 8}}) {
    for (int i = 0; i < convolutions; ++i, channels = factor * narrowest) {
      layers->push_back(nn::Conv2d(nn::Conv2dOptions(channels, factor * narrowest, 3).padding(1)));
      layers->push_back(relu());
    }
    layers->push_back(nn::MaxPool2d(2));
  }
  layers->extend(*nn::Sequential(nn::Flatten(), nn::Linear(channels * (full ? 7 * 7 : 1), hidden),
                                 relu(), nn::Dropout(), nn::Linear(hidden, hidden), relu(),
                                 nn::Dropout(), nn::Linear(hidden, full ? 1000 : 50)));
  return layers;
}

// Stands in for a download: a safetensors file of random weights that suit the module.
void write_weights(const std::filesystem::path& path, const nn::Module& module) {
  nlohmann::json header;
  size_t end = 0;
  for (const auto& item : module.named_parameters()) {
    header[item.key()] = {{"dtype", "F32"},
                          {"shape", item->sizes().vec()},
                          {"data_offsets", {end, end + item->nbytes()}}};
    end += item->nbytes();
  }
  const std::string text = header.dump();
  const uint64_t length = text.size();
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(&length), sizeof(length)) << text;
  for (const Tensor& parameter : module.parameters()) {
    const Tensor values = torch::zeros(parameter.sizes());
    if (values.dim() > 1) nn::init::kaiming_uniform_(values);
    file.write(static_cast<const char*>(values.const_data_ptr()),
               static_cast<std::streamsize>(values.nbytes()));
  }
  TORCH_CHECK(file.flush(), "cannot write ", path.string());
}

struct VggTransfer : Model {
  explicit VggTransfer(bool full)
      : side(full ? 224 : 32),
        backbone(register_module("backbone", vgg16(full))),
        head(register_module("head", nn::Sequential(nn::Linear(full ? 1000 : 50, 256), nn::ReLU(),
                                                    nn::Linear(256, 10)))) {}

  void load_weights(const std::filesystem::path& folder) override {
    const auto path = folder / ("vgg_transfer." + std::to_string(getpid()) + ".safetensors");
    for (nn::Sequential part : {backbone, head}) {
      write_weights(path, *part);
      spillway::load_safetensors(path, *part);
      std::filesystem::remove(path);
    }
  }

  // In any other order of dimensions, the CPU's convolution makes a copy of each of its arguments.
  Tensor loss(int64_t batch, torch::Device device) override {
    const Tensor images = torch::randn({batch, side, side, 3}).to(device).permute({0, 3, 1, 2});
    return torch::cross_entropy_loss(head->forward(backbone->forward(images)),
                                     torch::ones({batch}, torch::kLong).to(device));
  }

  const int64_t side;
  nn::Sequential backbone;
  nn::Sequential head;
};

}  // namespace

Example vgg_transfer() {
  return {.name = "vgg_transfer",
          .config = {.host_limit = Bytes::gib(4)},
          .card = Bytes::gib(6),
          .smallest = 50,
          .largest = 50,
          .make = &make<VggTransfer>,
          .loads_weights = true};
}

}  // namespace workloads
