// The command line that the examples share.

#include <CLI/CLI.hpp>

#include "examples/workloads/example.h"

int main(int argc, char** argv) {
  workloads::Example example = workloads::chosen();
  workloads::Options options;
  spillway::Config& config = example.config;
  CLI::App app("Plans and trains " + example.name + " on synthetic data.");
  const CLI::Range positive(1, 1 << 30, "POSITIVE");
  const auto add_mib = [&](const char* flag, std::optional<spillway::Bytes>& setting,
                           const char* help) {
    return app
        .add_option_function<int>(
            flag, [&setting](int mib) { setting = spillway::Bytes::mib(mib); }, help)
        ->check(positive);
  };

  std::optional<spillway::Bytes> budget;
  std::optional<spillway::Bytes> limit;
  add_mib("--host-budget-mib", budget, "Caps Spillway's own memory, in place of the example's cap");
  add_mib("--host-limit-mib", limit, "Caps the whole process, in place of the example's cap");
  add_mib("--tile-mib", config.tile_size, "Tiles every weight above this size");
  app.add_option("--spill-dir", config.spill_dirs, "A folder on each drive to spill to");
  app.add_option("--steps", options.steps)->check(positive)->capture_default_str();
  app.add_option_function<int>(
         "--size", [&](int size) { example.smallest = example.largest = size; },
         "The batch size or length, in place of the example's")
      ->check(positive);
  app.add_flag_callback(
      "--spill-activations", [&] { config.spill_activations = true; }, "Even with no limit");
  app.add_flag_callback(
      "--small", [&] { options.scale = workloads::Scale::kSmall; }, "A miniature of the model");
  app.add_flag("!--no-plan", options.plan, "Skip the dry run");
  app.add_flag("--sharded", options.sharded,
               "Share the model among the ranks of torchrun --no-python")
      ->excludes(app.add_flag("--plain", options.plain, "Use LibTorch alone, with no cap"));
  app.add_flag("--gpu", options.gpu, "Compute on the first GPU, within the size of the author's");
  app.add_flag("--keep-graphs", options.keep_graphs, "Sum the losses without detaching them");
  CLI11_PARSE(app, argc, argv);

  // CUDA's libraries alone take more of the host than some of these limits.
  if (options.gpu && config.host_limit) config.host_budget = std::exchange(config.host_limit, {});
  if (budget || limit) config.host_budget = budget, config.host_limit = limit;
  if (options.gpu) config.device_limit = example.card;
  if (options.plain) options.plan = false;
  return run(example, options);
}
