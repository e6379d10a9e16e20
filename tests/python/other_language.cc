// The C++ side of files_test.py.
// Usage: other_language FROM TO FIRST_STEP END_STEP, where FROM is a checkpoint or "-".

#include <torch/nn/modules/linear.h>
#include <torch/types.h>

#include <iostream>

#include "spillway/libtorch.h"

namespace {

void continue_run(const std::vector<std::string>& arguments) {
  torch::manual_seed(0);
  torch::nn::Module model;
  auto first = model.register_module("first", torch::nn::Linear(8, 16));
  auto second = model.register_module("second", torch::nn::Linear(16, 8));
  model.to(torch::kBFloat16);
  spillway::AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(1e-2));
  std::string note = "from C++";
  spillway::Checkpoint parts;
  parts.add("model", model).add("optimizer", optimizer).add("note", note).add_random_state();

  if (arguments.at(1) != "-") spillway::load_checkpoint(arguments[1], parts);
  for (int step = std::stoi(arguments.at(3)); step < std::stoi(arguments.at(4)); ++step) {
    optimizer.zero_grad();
    const torch::Tensor x = torch::randn({4, 8}).to(torch::kBFloat16);
    second->forward(first->forward(x).relu()).square().sum().backward();
    optimizer.step();
    torch::optim::OptimizerOptions& options = optimizer.param_groups()[0].options();
    options.set_lr(options.get_lr() / 2);
  }
  spillway::save_checkpoint(arguments[2], parts);
}

}  // namespace

int main(int argc, char** argv) try {
  continue_run({argv, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
