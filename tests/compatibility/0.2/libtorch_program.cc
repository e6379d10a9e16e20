// A LibTorch trainer that uses what is new in version 0.2. It works in the current folder.

#include <spillway/libtorch.h>
#include <torch/optim/adagrad.h>

#include <cmath>

namespace {

bool is_near(const torch::Tensor& tensor, double value) {
  return (tensor - value).abs().max().item<double>() < 1e-5;
}

}  // namespace

int main() {
  const spillway::Offload offload({.host_budget = spillway::Bytes::mib(2),
                                   .spill_dirs = {"."},
                                   .log_length = 2,
                                   .update_ahead = true,
                                   .quiet = true});
  torch::nn::Module model;
  const torch::Tensor first = model.register_parameter("first", torch::zeros({512, 512}));
  const torch::Tensor second = model.register_parameter("second", torch::zeros({512}));
  spillway::SGD fused({first}, torch::optim::SGDOptions(0.5).momentum(0.5), offload);
  torch::optim::Adagrad other({second}, torch::optim::AdagradOptions(0.25));
  offload.manage(other);

  // Each of the two micro-batches adds 1 to every gradient.
  const auto train = [&] {
    model.zero_grad();
    const std::vector<size_t> indices = offload.interleave(2, [&](size_t index) {
      (first.sum() + second.sum()).backward();
      return index;
    });
    TORCH_CHECK(indices.size() == 2 && indices[1] == 1);
    fused.step();
    spillway::streamed_step(other);
  };

  spillway::Checkpoint run;
  run.add("model", model).add("fused", fused).add("other", other);
  train();
  spillway::PendingSave saving = spillway::save_checkpoint_async("first", run);
  train();
  TORCH_CHECK(saving.wait().ok());
  spillway::load_checkpoint("first", run);
  TORCH_CHECK(is_near(first, -1) && is_near(second, -0.25));
  train();
  TORCH_CHECK(is_near(first, -2.5) && is_near(second, -0.25 - 0.5 / std::sqrt(8)));
}
