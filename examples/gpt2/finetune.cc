// Fine-tunes GPT-2 under a host budget. It takes token ids and prints one JSON event a line;
// demo.py supplies the model and the tokenizer, and presents the events.

#include <ATen/autocast_mode.h>
#include <spillway/libtorch.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "examples/common/process.h"
#include "examples/common/stats_json.h"
#include "examples/common/wide_matmul.h"
#include "examples/gpt2/model.h"
#include "examples/gpt2/options.h"

namespace gpt2 {
namespace {

using nlohmann::json;

void emit(const json& event) { std::cout << event << '\n' << std::flush; }

Shape read_shape(const std::string& path) {
  const json config = json::parse(std::ifstream(path));
  const Shape shape = {.vocabulary = config.at("vocab_size"),
                       .positions = config.at("n_positions"),
                       .width = config.at("n_embd"),
                       .layers = config.at("n_layer"),
                       .heads = config.at("n_head")};
  TORCH_CHECK(shape.heads > 0 && shape.width % shape.heads == 0, path, ": n_embd (", shape.width,
              ") must be a multiple of n_head (", shape.heads, ")");
  return shape;
}

torch::Tensor read_tokens(const std::string& path, const Shape& shape) {
  const auto ids = json::parse(std::ifstream(path)).get<std::vector<int64_t>>();
  TORCH_CHECK(ids.size() >= 2, path, " holds ", ids.size(), " tokens, and a loss needs 2 or more");
  for (const int64_t id : ids) {
    TORCH_CHECK(id >= 0 && id < shape.vocabulary, path, " holds token ", id, " and the model has ",
                shape.vocabulary, " tokens; use the model's own tokenizer");
  }
  return torch::tensor(ids);
}

// The inputs of a step and the one token after them. Steps go through the text in order, again and
// again, and the last window of a pass moves back so that it is full.
torch::Tensor window(const torch::Tensor& text, int64_t window_tokens, int64_t step) {
  const int64_t inputs = text.size(0) - 1;
  const int64_t length = std::min(window_tokens, inputs);
  const int64_t windows = (inputs + length - 1) / length;
  return text.narrow(0, std::min(step % windows * length, inputs - length), length + 1);
}

torch::Tensor loss_of(Model& model, const torch::Tensor& tokens, const Options& options) {
  const torch::DeviceType device = tokens.device().type();
  at::autocast::set_autocast_dtype(device, torch::kBFloat16);
  at::autocast::set_autocast_enabled(device, options.autocast);
  torch::Tensor loss = model.loss(tokens);
  at::autocast::set_autocast_enabled(device, false);
  at::autocast::clear_cache();
  return loss;
}

// Reports the loss on the start of the text, and how the model continues its first few tokens.
void evaluate(Model& model, const torch::Tensor& text, const Options& options) {
  const torch::NoGradGuard no_grad;
  const double loss =
      loss_of(model, window(text, options.window_tokens, 0), options).item<double>();
  const torch::Tensor on_cpu = text.cpu();
  const auto* start = on_cpu.const_data_ptr<int64_t>();
  std::vector<int64_t> sample(start, start + std::min(options.prompt_tokens, text.size(0)));
  for (int64_t i = 0; i < options.sample_tokens; ++i) {
    sample.push_back(model.likeliest_next_token(torch::tensor(sample).to(text.device())));
  }
  emit({{"event", "evaluation"}, {"loss", loss}, {"sample", sample}});
}

void train(Model& model, spillway::AdamW& optimizer, const torch::Tensor& text,
           const Options& options) {
  const auto start = std::chrono::steady_clock::now();
  double seconds = 0;
  for (int64_t step = 0; step < options.steps && seconds < options.seconds; ++step) {
    optimizer.zero_grad();
    const torch::Tensor loss = loss_of(model, window(text, options.window_tokens, step), options);
    loss.backward();
    const double gradient_norm = optimizer.clip_grad_norm(1.0);
    optimizer.step();

    seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    emit({{"event", "step"},
          {"step", step + 1},
          {"loss", loss.item<double>()},
          {"gradient_norm", gradient_norm},
          {"seconds", seconds}});
  }
}

int64_t count_parameters(const Model& model) {
  int64_t count = 0;
  for (const torch::Tensor& parameter : model.parameters()) count += parameter.numel();
  return count;
}

void run(const Options& options) {
  const Shape shape = read_shape(options.config_file);
  torch::Tensor text = read_tokens(options.tokens_file, shape);
  const int64_t longest =
      std::max(options.window_tokens, options.prompt_tokens + options.sample_tokens);
  TORCH_CHECK(longest <= shape.positions, "the model has ", shape.positions, " positions and ",
              longest, " are needed; lower --window-tokens or --sample-tokens");
  const bool wide =
      !options.gpu && !options.fp32 && !options.stock_matmul && wide_matmul::enable_if_faster();

  spillway::Config config;
  config.host_budget = spillway::Bytes::mib(options.budget_mib);
  config.spill_dirs.assign(options.spill_dirs.begin(), options.spill_dirs.end());
  if (options.compact) config.state = spillway::StateFormat::kCompact;
  const spillway::Offload offload(config);
  const torch::Device device = options.gpu ? offload.device() : torch::kCPU;
  TORCH_CHECK(device.is_cpu() != options.gpu,
              "--gpu needs a GPU, and the program whose name ends in _cuda");

  torch::manual_seed(options.seed);
  const auto model = offload.build(
      [&] {
        auto made = std::make_shared<Model>(shape);
        if (!options.fp32) made->to(torch::kBFloat16);
        return made;
      },
      {.device = device});
  text = text.to(device);
  if (!options.weights_file.empty()) spillway::load_safetensors(options.weights_file, *model);
  emit({{"event", "loaded"},
        {"parameters", count_parameters(*model)},
        {"wide_matmul", wide},
        {"stats", offload.stats()}});

  evaluate(*model, text, options);
  const auto save = [&] {
    if (options.save_dir.empty()) return;
    spillway::save_safetensors(options.save_dir, *model, {.shard_size = spillway::Bytes::mib(256)});
  };
  if (options.steps == 0) return save();

  spillway::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(options.lr), offload);
  const spillway::Stats before = offload.stats();
  train(*model, optimizer, text, options);
  const spillway::Stats after = offload.stats();
  offload.synchronize();
  save();

  evaluate(*model, text, options);
  emit({{"event", "finished"},
        {"before_training", before},
        {"after_training", after},
        {"peak_rss_bytes", process::peak_rss_bytes()}});
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) {
  CLI::App app("Fine-tunes GPT-2 on token ids. For plain text, use scripts/demo.");
  gpt2::Options options;
  gpt2::declare_options(app, options);
  CLI11_PARSE(app, argc, argv);
  try {
    gpt2::run(options);
    return 0;
  } catch (const c10::Error& error) {
    std::cerr << "error: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}
