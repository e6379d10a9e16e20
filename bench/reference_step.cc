// Times Spillway on the reference workload and prints one JSON line. peers.py does the same for the
// other sides, and `compare` runs them all.
//
// `step()` returns before its update is done, so a step is timed from one call to the next. Each
// such span holds one whole update, because the forward pass waits for every parameter.

#include <spillway/libtorch.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

#include "bench/reference_model.h"
#include "bench/small_tensors_model.h"
#include "examples/common/process.h"
#include "examples/common/wide_matmul.h"

namespace reference {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kWarmUpSteps = 2;

struct Options {
  int64_t layers = 24;
  int64_t width = 1024;
  int64_t tokens = 256;
  int64_t small_tensors = 0;
  int micro_batches = 1;
  int steps = 5;
  double learning_rate = 1e-4;
  uint64_t budget_mib = 768;
  std::vector<std::string> spill_dirs;
  std::string save_dir;
  bool stock_matmul = false;
  bool compact = false;
  bool gpu = false;
  bool interleave = false;
  bool passes_only = false;
  bool take_turns = false;
};

double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

// Lets the other sides of a comparison run.
void await_turn(const Options& options) {
  if (!options.take_turns) return;
  std::cout << "paused\n" << std::flush;
  std::cin.ignore(1);
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// What Spillway's own counters gained in each of `steps` steps.
nlohmann::json per_step(const spillway::Stats& before, const spillway::Stats& after, int steps) {
  const auto rate = [&](auto from, auto to) { return static_cast<double>(to - from) / steps; };
  return {{"stalls", rate(before.stalls.count, after.stalls.count)},
          {"disk_stall_seconds", rate(before.stalls.disk_seconds, after.stalls.disk_seconds)},
          {"host_stall_seconds", rate(before.stalls.host_seconds, after.stalls.host_seconds)},
          {"update_stall_seconds", rate(before.stalls.update_seconds, after.stalls.update_seconds)},
          {"device_stall_seconds", rate(before.stalls.device_seconds, after.stalls.device_seconds)},
          {"disk_read_bytes", rate(before.disk_read_bytes, after.disk_read_bytes)},
          {"disk_written_bytes", rate(before.disk_written_bytes, after.disk_written_bytes)},
          {"demand_read_bytes", rate(before.demand_read_bytes, after.demand_read_bytes)},
          {"relocated_bytes", rate(before.relocated_bytes, after.relocated_bytes)}};
}

// To and from the drive.
uint64_t activation_bytes(const spillway::Stats& stats) {
  const spillway::Traffic& traffic = stats.disk.traffic_by_role.activation;
  return traffic.bytes_in + traffic.bytes_out;
}

struct Workload {
  std::shared_ptr<torch::nn::Module> model;
  std::function<torch::Tensor(const torch::Tensor&)> forward;
};

Workload make_workload(const Options& options) {
  const auto keep = [](const auto& made) -> Workload {
    made->to(torch::kBFloat16);
    return {made, [made](const torch::Tensor& batch) { return made->forward(batch); }};
  };
  torch::manual_seed(0);
  return options.small_tensors > 0 ? keep(std::make_shared<SmallTensors>(options.small_tensors))
                                   : keep(std::make_shared<Model>(options.layers, options.width));
}

torch::Tensor make_batch(const Options& options, torch::Device device) {
  const int64_t sequences = options.tokens / kSequenceTokens;
  return torch::randint(kVocabulary, {sequences, kSequenceTokens + 1}, torch::kInt64).to(device);
}

// The computing that no offloading can avoid: plain LibTorch, with no optimizer.
nlohmann::json time_passes(const Options& options) {
  const torch::Device device = options.gpu ? torch::kCUDA : torch::kCPU;
  const Workload workload = make_workload(options);
  workload.model->to(device);
  const torch::Tensor batch = make_batch(options, device);
  std::vector<double> forward;
  std::vector<double> backward;
  for (int i = -kWarmUpSteps; i < options.steps; ++i) {
    if (i >= 0) await_turn(options);
    workload.model->zero_grad();
    const Clock::time_point start = Clock::now();
    const torch::Tensor loss = workload.forward(batch);
    // Each reading waits for the device.
    TORCH_CHECK(std::isfinite(loss.item<double>()), "the loss is not finite");
    const Clock::time_point middle = Clock::now();
    loss.backward();
    static_cast<void>(loss.item<double>());
    if (i < 0) continue;
    forward.push_back(seconds_between(start, middle));
    backward.push_back(seconds_between(middle, Clock::now()));
  }
  await_turn(options);
  return {{"forward_seconds", forward}, {"backward_seconds", backward}};
}

// A save costs the time of the steps during it, beyond that of as many usual ones. `step_with`
// takes a step, and calls its argument, unless that is empty, as soon as the update has started.
nlohmann::json time_saves(const std::filesystem::path& folder, torch::nn::Module& model,
                          spillway::Optimizer& optimizer,
                          const std::function<void(std::function<void()>)>& step_with,
                          double usual_seconds) {
  const std::filesystem::path path = folder / "reference-step-checkpoint";
  nlohmann::json saves;
  for (const bool waits : {true, false}) {
    nlohmann::json& figures = saves[waits ? "blocking" : "not_blocking"];
    spillway::PendingSave saving;
    const Clock::time_point start = Clock::now();
    step_with([&] {
      const Clock::time_point called = Clock::now();
      if (waits) spillway::save_checkpoint(path, model, optimizer);
      if (!waits) saving = spillway::save_checkpoint_async(path, model, optimizer);
      figures["call_seconds"] = seconds_between(called, Clock::now());
    });
    int steps = 1;
    for (; !saving.done(); ++steps) step_with({});
    TORCH_CHECK(saving.wait().ok(), saving.wait().ToString());
    figures["steps"] = steps;
    figures["lost_seconds"] = seconds_between(start, Clock::now()) - steps * usual_seconds;
    std::filesystem::remove_all(path);
  }
  return saves;
}

nlohmann::json train(const Options& options) {
  spillway::Config config;
  config.host_budget = spillway::Bytes::mib(options.budget_mib);
  config.spill_dirs.assign(options.spill_dirs.begin(), options.spill_dirs.end());
  if (options.compact) config.state = spillway::StateFormat::kCompact;
  const spillway::Offload offload(config);

  const torch::Device device = options.gpu ? offload.device() : torch::kCPU;
  TORCH_CHECK(options.gpu != device.is_cpu(), "--gpu needs a GPU, and reference_step_cuda");

  Workload workload;
  const auto model = offload.build(
      [&] {
        workload = make_workload(options);
        return workload.model;
      },
      {.device = device});
  const torch::Tensor batch = make_batch(options, device);
  spillway::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(options.learning_rate),
                            offload);
  int64_t parameters = 0;
  for (const torch::Tensor& parameter : model->parameters()) parameters += parameter.numel();

  std::vector<double> losses;
  std::vector<double> forward_seconds;  // of each step's first pass, which waits for the update
  std::function<void()> after_step;
  const auto step_of = [&](int micro_batches) {
    const Clock::time_point start = Clock::now();
    if (!losses.empty()) optimizer.step();
    optimizer.zero_grad();
    if (after_step) std::exchange(after_step, {})();
    torch::Tensor loss;
    const auto work = [&](size_t index) {
      const torch::Tensor own = workload.forward(batch);
      if (index == 0) forward_seconds.push_back(seconds_between(start, Clock::now()));
      (own / micro_batches).backward();
      loss = own.detach();
    };
    if (options.interleave) offload.interleave(micro_batches, work);
    for (int i = 0; i < micro_batches && !options.interleave; ++i) work(i);
    optimizer.clip_grad_norm(1.0);
    losses.push_back(loss.item<double>());
  };
  const auto step = [&] { step_of(options.micro_batches); };
  for (int i = 0; i < kWarmUpSteps; ++i) step_of(1);
  // Until a log has gone round once, it has fewer entries to read than it will have.
  for (uint64_t entries = 1; entries < offload.stats().log_length; ++entries) step_of(1);
  for (int i = 0; i < kWarmUpSteps && options.micro_batches > 1; ++i) step();
  forward_seconds.clear();

  const uint64_t disk_bytes_before = process::disk_bytes();
  const uint64_t written_bytes_before = process::written_bytes();
  const spillway::Stats before = offload.stats();
  const uint64_t setup_peak_rss_bytes = process::peak_rss_bytes();
  process::reset_peak_rss();
  std::vector<double> seconds;
  for (int i = 0; i < options.steps; ++i) {
    await_turn(options);
    const Clock::time_point start = Clock::now();
    step();
    seconds.push_back(seconds_between(start, Clock::now()));
  }
  await_turn(options);
  const uint64_t disk_bytes = process::disk_bytes() - disk_bytes_before;
  const uint64_t written_bytes = process::written_bytes() - written_bytes_before;
  const spillway::Stats after = offload.stats();

  const uint64_t peak_rss_bytes = process::peak_rss_bytes();
  nlohmann::json saves;
  if (!options.save_dir.empty()) {
    const auto step_with = [&](std::function<void()> call) {
      after_step = std::move(call), step();
    };
    saves = time_saves(options.save_dir, *model, optimizer, step_with, median(seconds));
  }

  const Clock::time_point last_start = Clock::now();
  optimizer.step();
  offload.synchronize();
  const uint64_t skipped_steps = offload.stats().skipped_steps;
  TORCH_CHECK(skipped_steps == 0, skipped_steps, " steps were skipped, so the times mean nothing");
  return {
      {"side", "spillway"},
      {"parameters", parameters},
      {"step_seconds", median(seconds)},
      {"each_step_seconds", seconds},
      {"forward_seconds", forward_seconds},
      {"last_update_seconds", seconds_between(last_start, Clock::now())},
      {"losses", losses},
      {"saves", saves},
      {"log_length", after.log_length},
      {"ahead_share", static_cast<double>(after.ahead_elements - before.ahead_elements) /
                          static_cast<double>(after.updated_elements - before.updated_elements)},
      {"wrong_guesses", after.wrong_guesses - before.wrong_guesses},
      {"peak_rss_bytes", peak_rss_bytes},
      {"setup_peak_rss_bytes", setup_peak_rss_bytes},
      {"disk_bytes_per_parameter",
       static_cast<double>(disk_bytes) / options.steps / static_cast<double>(parameters)},
      {"activation_bytes_per_parameter",
       static_cast<double>(activation_bytes(after) - activation_bytes(before)) / options.steps /
           static_cast<double>(parameters)},
      {"group_size", after.group_size},
      {"written_bytes_per_parameter",
       static_cast<double>(written_bytes) / options.steps / static_cast<double>(parameters)},
      {"per_step", per_step(before, after, options.steps)},
      {"host_peak_bytes", after.host.peak_bytes},
      {"device_peak_bytes", after.device.peak_bytes},
      {"io_backend", after.io_backend},
      {"direct_io", after.direct_io},
      {"simd", after.simd}};
}

nlohmann::json run(const Options& options) {
  TORCH_CHECK(options.width % kHeadWidth == 0, "--width must be a multiple of ", kHeadWidth);
  TORCH_CHECK(options.tokens % kSequenceTokens == 0, "--tokens must be a multiple of ",
              kSequenceTokens);
  const bool wide = !options.stock_matmul && wide_matmul::enable_if_faster();
  nlohmann::json figures = options.passes_only ? time_passes(options) : train(options);
  figures["wide_matmul"] = wide;
  return figures;
}

}  // namespace
}  // namespace reference

int main(int argc, char** argv) {
  CLI::App app("Times Spillway's training step on the reference workload.");
  reference::Options options;
  app.add_option("--spill-dir", options.spill_dirs, "A folder on each drive to spill to");
  app.add_option("--save-dir", options.save_dir,
                 "Also time a checkpoint in this folder, blocking and not");
  app.add_flag("--no-wide-matmul", options.stock_matmul,
               "Use LibTorch's own bf16 products even where they are slow");
  app.add_flag("--compact", options.compact, "Keep compact optimizer state");
  app.add_flag("--interleave", options.interleave, "Let the micro-batches take turns");
  app.add_flag("--gpu", options.gpu, "Compute on the first GPU");
  app.add_flag("--passes-only", options.passes_only,
               "Time one forward and one backward pass in plain LibTorch instead");
  app.add_flag("--take-turns", options.take_turns,
               "Around each timed step, print 'paused' and wait for an empty line");
  app.option_defaults()->always_capture_default();
  const CLI::Range positive(1, 1 << 30, "POSITIVE");
  app.add_option("--layers", options.layers)->check(positive);
  app.add_option("--width", options.width, "A multiple of 64")->check(positive);
  app.add_option("--tokens", options.tokens, "In a micro-batch: a multiple of 256")
      ->check(positive);
  app.add_option("--micro-batches", options.micro_batches, "Of --tokens each")->check(positive);
  app.add_option("--small-tensors", options.small_tensors, "Train that many instead of the GPT")
      ->check(positive);
  app.add_option("--steps", options.steps, "Timed after those that warm up")->check(positive);
  app.add_option("--learning-rate", options.learning_rate)->check(CLI::PositiveNumber);
  app.add_option("--budget-mib", options.budget_mib, "The host budget")->check(positive);
  CLI11_PARSE(app, argc, argv);
  try {
    std::cout << reference::run(options) << '\n';
    return 0;
  } catch (const c10::Error& error) {
    std::cerr << "error: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
