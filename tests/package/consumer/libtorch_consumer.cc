// Takes one optimizer step through spillway::libtorch.

#include <spillway/libtorch.h>

#include <cmath>
#include <iostream>

int main() {
  spillway::Config config;
  config.host_budget = spillway::Bytes::mib(16);
  config.spill_dirs = {"."};
  const spillway::Offload offload(config);

  const torch::Tensor weight = torch::ones({1000}, torch::requires_grad());
  spillway::Adam optimizer(std::vector{weight}, torch::optim::AdamOptions(0.25), offload);
  weight.sum().backward();
  optimizer.step();

  // Adam's first step is as long as its learning rate.
  const double mean = weight.mean().item<double>();
  std::cout << "mean weight: " << mean << '\n';
  return std::abs(mean - 0.75) < 1e-6 ? 0 : 1;
}
