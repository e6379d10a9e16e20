// A LibTorch trainer, written against version 0.1. It works in the current folder.

#include <spillway/libtorch.h>
#include <spillway/process_group.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/schedulers/step_lr.h>

#include <cmath>
#include <cstdlib>

namespace {

using spillway::Bytes;

bool is_near(const torch::Tensor& tensor, double value) {
  return (tensor - value).abs().max().item<double>() < 1e-5;
}

torch::nn::Linear build(const spillway::Offload& offload) {
  auto model = offload.build([] { return torch::nn::Linear(torch::nn::LinearOptions(512, 512)); },
                             {.device = torch::kCPU, .dtype = torch::kFloat, .initialize = false});
  // The changelog's upgrade step, for a program that wants zeros in weights that it does not load.
  for (const torch::Tensor& parameter : model->parameters()) parameter.detach().zero_();
  return model;
}

// With a constant gradient, each of Adam's steps is as long as its learning rate.
void train(torch::nn::Linear& model, spillway::Optimizer& optimizer) {
  optimizer.zero_grad();
  const auto forward = [&](const torch::Tensor& input) { return model(input); };
  (8 * spillway::recompute(forward, torch::ones({1, 512})).sum()).backward();
  optimizer.unscale_grad(8);
  TORCH_CHECK(std::abs(optimizer.clip_grad_norm(1e9) - std::sqrt(513 * 512)) < 0.01);
  optimizer.step();
  TORCH_CHECK(!optimizer.last_step_skipped());
}

void tune(const spillway::Offload& offload, const torch::Tensor& bias) {
  spillway::Thresholds thresholds = offload.thresholds();
  thresholds.min_spill_size = Bytes(0);
  offload.set_thresholds(thresholds);
  offload.set_budgets({.host = Bytes::mib(3)});
  offload.set_lowest_tier(bias, spillway::Tier::kHost);
  TORCH_CHECK(offload.config().host_budget == Bytes::mib(3));
  TORCH_CHECK(offload.memory_report().host.budget_bytes == Bytes::mib(3).count());
}

// Only under torchrun.
void use_group(const spillway::Config& config) {
  const auto group = spillway::init_process_group(std::chrono::minutes(1));
  const spillway::Offload offload(config, *group);
  TORCH_CHECK(offload.rank() == group->getRank() && offload.ranks() == group->getSize());
}

}  // namespace

int main() {
  const spillway::Config config{.host_budget = Bytes::mib(2), .spill_dirs = {"."}};
  const spillway::Offload offload(config);
  torch::nn::Linear model = build(offload);
  spillway::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(0.25).weight_decay(0),
                            offload);
  torch::optim::StepLR schedule(optimizer, 100);

  const spillway::Plan plan = offload.plan([&] { train(model, optimizer); });
  TORCH_CHECK(plan.fits, to_string(plan));
  train(model, optimizer);
  spillway::save_checkpoint("steps/1", *model, optimizer);
  tune(offload, model->bias);
  train(model, optimizer);
  offload.synchronize();
  TORCH_CHECK(is_near(model->weight, -0.5) && offload.stats().disk_read_bytes > 0);

  std::string place = "epoch 1";
  const torch::Tensor average = torch::ones({9});
  offload.manage(average);
  spillway::Checkpoint run;
  run.add("model", *model).add("optimizer", optimizer).add("schedule", schedule);
  run.add("average", average).add("place", place).add_random_state();
  spillway::save_checkpoint("steps/2", run);
  spillway::load_checkpoint("steps/1", *model, optimizer);
  TORCH_CHECK(is_near(model->weight, -0.25));
  place.clear();
  spillway::load_checkpoint("steps/2", run);
  TORCH_CHECK(is_near(model->weight, -0.5) && place == "epoch 1");
  {
    const spillway::TensorLease lease = offload.lease(average, spillway::Access::kRead);
    TORCH_CHECK(*average.const_data_ptr<float>() == 1);
  }

  spillway::save_safetensors("export", *model,
                             {.dtype = torch::kBFloat16, .shard_size = Bytes::mib(1)});
  torch::nn::Linear copy = build(offload);
  const spillway::LoadReport report = spillway::load_safetensors(
      "export", *copy,
      {.file_name_of = [](const std::string& name) { return name; }, .allow_missing = true});
  TORCH_CHECK(report.missing.empty() && report.unused.empty());
  spillway::Adam other(copy->parameters(), torch::optim::AdamOptions(0.5), offload);
  train(copy, other);
  TORCH_CHECK(is_near(copy->bias, -1));

  if (std::getenv("RANK") != nullptr) use_group(config);
}
