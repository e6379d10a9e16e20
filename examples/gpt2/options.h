// The command line of gpt2_finetune.
#pragma once

#include <CLI/CLI.hpp>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace gpt2 {

struct Options {
  std::string config_file;
  std::string weights_file;
  std::string tokens_file;
  std::string save_dir;
  std::vector<std::string> spill_dirs;
  uint64_t budget_mib = 256;
  int64_t steps = std::numeric_limits<int64_t>::max();
  double seconds = std::numeric_limits<double>::infinity();
  double lr = 2e-4;
  int64_t window_tokens = 128;
  int64_t prompt_tokens = 8;
  int64_t sample_tokens = 40;
  uint64_t seed = 0;
  bool gpu = false;
  bool fp32 = false;
  bool autocast = false;
  bool compact = false;
  bool stock_matmul = false;
};

inline void declare_options(CLI::App& app, Options& options) {
  const CLI::Range positive(int64_t{1}, int64_t{1} << 40, "POSITIVE");
  app.add_option("--config", options.config_file, "The model's config.json")
      ->required()
      ->check(CLI::ExistingFile);
  app.add_option("--tokens", options.tokens_file, "A JSON array of the text's token ids")
      ->required()
      ->check(CLI::ExistingFile);
  app.add_option("--weights", options.weights_file, "Safetensors weights (default: random ones)");
  app.add_option("--save", options.save_dir, "A folder for the final weights, as safetensors");
  app.add_option("--spill-dir", options.spill_dirs, "A folder on each drive to spill to");

  auto* length = app.add_option_group("Length", "Training stops at whichever comes first");
  length->add_option("--steps", options.steps, "With 0, only the loss is measured")
      ->check(CLI::NonNegativeNumber);
  length->add_option("--seconds", options.seconds)->check(CLI::PositiveNumber);
  length->require_option(1, 2);

  app.add_flag("--gpu", options.gpu, "Compute on the GPU");
  CLI::Option* const fp32 =
      app.add_flag("--fp32", options.fp32, "Keep the weights in fp32 and not in bf16");
  app.add_flag("--autocast", options.autocast, "Compute in bf16 all the same")->needs(fp32);
  app.add_flag("--compact", options.compact, "Keep compact optimizer state");
  app.add_flag("--no-wide-matmul", options.stock_matmul,
               "Use LibTorch's own bf16 products even where they are slow");

  app.option_defaults()->always_capture_default();
  app.add_option("--budget-mib", options.budget_mib, "The host budget")->check(positive);
  app.add_option("--seed", options.seed, "Of random weights");
  app.add_option("--lr", options.lr, "The learning rate")->check(CLI::PositiveNumber);
  app.add_option("--window-tokens", options.window_tokens, "Tokens in a step")->check(positive);
  app.add_option("--prompt-tokens", options.prompt_tokens, "Tokens of the text that start a sample")
      ->check(positive);
  app.add_option("--sample-tokens", options.sample_tokens, "Tokens to generate after them")
      ->check(CLI::NonNegativeNumber);
}

}  // namespace gpt2
