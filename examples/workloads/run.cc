// The trainer that the examples share: build, plan, train, and measure with the kernel's counters.

#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "examples/common/process.h"
#include "examples/workloads/model.h"
#include "spillway/libtorch.h"
#include "spillway/process_group.h"

namespace workloads {
namespace {

int local_rank() {
  const char* const rank = std::getenv("LOCAL_RANK");  // NOLINT(concurrency-mt-unsafe)
  return rank != nullptr ? std::stoi(rank) : 0;
}

struct Trainer {
  Trainer(const Example& example, const Options& options) {
    const torch::optim::AdamOptions adam(1e-6);
    const auto make = [&] { return example.make(options.scale); };
    if (options.plain) {
      if (options.gpu) device = torch::kCUDA;
      model = make();
      model->to(device);
      optimizer = std::make_unique<torch::optim::Adam>(model->parameters(), adam);
    } else {
      offload = options.sharded ? spillway::Offload(example.config, *spillway::init_process_group())
                                : spillway::Offload(example.config);
      if (options.gpu) device = offload->device(options.sharded ? local_rank() : 0);
      TORCH_CHECK(device.is_cpu() != options.gpu,
                  "--gpu needs a GPU, and the program whose name ends in _cuda");
      model = offload->build(make, {.device = device, .initialize = !example.loads_weights});
      optimizer = std::make_unique<spillway::Adam>(model->parameters(), adam, *offload);
    }
    const auto& folders = example.config.spill_dirs;
    model->load_weights(folders.empty() ? std::filesystem::temp_directory_path() : folders.front());
  }

  Tensor step(int64_t size) const {
    optimizer->zero_grad();
    Tensor loss = model->loss(size, device);
    loss.backward();
    optimizer->step();
    return loss;
  }

  std::optional<spillway::Offload> offload;
  torch::Device device = torch::kCPU;
  std::shared_ptr<Model> model;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
};

nlohmann::json figures_of(const spillway::Plan& plan) {
  return {{"fits", plan.fits},
          {"peak_rss_bytes", plan.host.total_bytes},
          {"device_bytes", plan.device.total_bytes},
          {"min_host_limit_bytes", plan.host.min_limit.count()},
          {"disk_bytes", plan.disk_read_bytes + plan.disk_written_bytes},
          {"step_seconds", plan.step_seconds},
          {"terabytes_written_per_day", plan.terabytes_written_per_day}};
}

// The first steps are of the largest size, so that any run of a few steps has its peak in it.
nlohmann::json train(const Trainer& trainer, const Example& example, const Options& options) {
  constexpr int kLargestSteps = 2;
  std::mt19937 random(1);
  std::uniform_int_distribution<int64_t> sizes(example.smallest, example.largest);
  nlohmann::json steps = nlohmann::json::array();
  Tensor running_loss = torch::zeros({}, trainer.device);
  // The one that warms up has no update to wait for.
  for (int i = -1; i < options.steps; ++i) {
    const int64_t size = i < kLargestSteps ? example.largest : sizes(random);
    const auto start = std::chrono::steady_clock::now();
    const uint64_t disk_before = process::disk_bytes();
    const Tensor loss = trainer.step(size);
    running_loss += options.keep_graphs ? loss : loss.detach();
    const auto value = loss.item<double>();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    const uint64_t disk_bytes = process::disk_bytes() - disk_before;
    std::cout << (i < 0 ? "warm-up" : "step " + std::to_string(i + 1)) << ", size " << size
              << ": loss " << value << ", " << seconds.count() << " s, "
              << to_string(Bytes(disk_bytes)) << " of disk traffic, peak RSS "
              << to_string(Bytes(process::peak_rss_bytes())) << '\n';
    if (i >= 0)
      steps.push_back({{"size", size},
                       {"loss", value},
                       {"seconds", seconds.count()},
                       {"disk_bytes", disk_bytes}});
  }
  if (trainer.offload) std::cout << to_string(trainer.offload->memory_report());
  return steps;
}

int run_or_throw(const Example& example, const Options& options) {
  std::cout << std::unitbuf;
  torch::manual_seed(0);
  const Trainer trainer(example, options);
  // Each rank draws batches of its own, and the first speaks for all.
  if (const int rank = trainer.offload ? trainer.offload->rank() : 0; rank > 0) {
    torch::manual_seed(rank);
    std::cout.setstate(std::ios::failbit);
  }
  int64_t parameters = 0;
  for (const Tensor& parameter : trainer.model->parameters())
    parameters += parameter.requires_grad() ? parameter.numel() : 0;
  std::cout << example.name << ": " << parameters << " trained parameters" << '\n';
  nlohmann::json figures = {{"parameters", parameters}};

  if (options.plan) {
    const spillway::Plan plan = trainer.offload->plan([&] { trainer.step(example.largest); });
    std::cout << to_string(plan);
    if (!plan.fits) return 1;
    figures["plan"] = figures_of(plan);
  }
  figures["peak_rss_before_bytes"] = process::peak_rss_bytes();
  process::reset_peak_rss();
  figures["steps"] = train(trainer, example, options);
  figures["peak_rss_bytes"] = process::peak_rss_bytes();
  if (trainer.offload) {
    trainer.offload->synchronize();
    const spillway::Stats stats = trainer.offload->stats();
    figures["spill_bytes"] = stats.disk.used_bytes;
    figures["sent_bytes"] = stats.sent_bytes;
  }
  std::cout << figures << '\n';
  return 0;
}

}  // namespace

int run(const Example& example, const Options& options) {
  try {
    return run_or_throw(example, options);
  } catch (const c10::Error& error) {
    std::cerr << "error: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}

}  // namespace workloads
