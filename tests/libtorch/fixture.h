// Runs one piece of training code twice, on plain LibTorch and on Spillway, and compares.
#pragma once

#include <ATen/autocast_mode.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/utils/clip_grad.h>

#include "examples/common/process.h"
#include "spillway/libtorch.h"
#include "tests/libtorch/models.h"
#include "tests/support/budgets.h"
#include "tests/support/eventually.h"

namespace spillway::testing {

using Tensors = std::vector<torch::Tensor>;

// Plain LibTorch without an Offload, and Spillway with one.
struct Side {
  std::optional<Offload> offload;

  // An eps this large keeps Adam from magnifying gradients that are only rounding noise.
  template <typename Parameters>
  std::unique_ptr<torch::optim::Optimizer> adamw(
      const Parameters& parameters, const torch::optim::AdamWOptions& options =
                                        torch::optim::AdamWOptions(3e-3).eps(1e-5)) const {
    if (offload) return std::make_unique<AdamW>(parameters, options, *offload);
    return std::make_unique<torch::optim::AdamW>(parameters, options);
  }
  void manage(const nn::Module& module) const {
    if (offload) offload->manage(module);
  }
  double clip(torch::optim::Optimizer& optimizer, double max_norm) const {
    if (offload) return dynamic_cast<Optimizer&>(optimizer).clip_grad_norm(max_norm);
    return nn::utils::clip_grad_norm_(optimizer.parameters(), max_norm);
  }
};

inline void take_step(torch::optim::Optimizer& optimizer, Model& model) {
  optimizer.zero_grad();
  model.loss().backward();
  optimizer.step();
}

// In ordinary memory, however large they are.
inline Tensors clones_of(const Tensors& tensors) {
  Tensors clones;
  for (const auto& tensor : tensors) {
    clones.push_back(torch::empty(tensor.sizes(), tensor.options()).copy_(tensor.detach()));
  }
  return clones;
}

inline Tensors state_of(const nn::Module& module) {
  Tensors state = module.parameters();
  for (const auto& buffer : module.buffers()) state.push_back(buffer);
  return clones_of(state);
}

inline void expect_close(const Tensors& actual, const Tensors& expected, double tolerance = 2e-5) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    ASSERT_EQ(actual[i].sizes(), expected[i].sizes()) << "tensor " << i;
    const auto wanted = expected[i].cpu().to(torch::kDouble);
    const auto error = (actual[i].cpu().to(torch::kDouble) - wanted).abs() / (1 + wanted.abs());
    EXPECT_LE(error.numel() == 0 ? 0 : error.max().item<double>(), tolerance) << "tensor " << i;
  }
}

inline void expect_identical(const Tensors& actual, const Tensors& expected) {
  expect_close(actual, expected, 0);
}

template <typename Call>
std::string thrown_by(const Call& call) {
  try {
    call();
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  }
  return "nothing was thrown";
}

// The CPU's, while it exists.
struct Autocast {
  Autocast() { at::autocast::set_autocast_enabled(at::kCPU, true); }
  ~Autocast() {
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
};

// Also starts the peak again.
inline uint64_t rss_bytes() {
  process::reset_peak_rss();
  return process::peak_rss_bytes();
}

// How much the peak RSS rises during the call.
template <typename Call>
uint64_t rss_growth(const Call& call) {
  const uint64_t before = rss_bytes();
  call();
  return process::peak_rss_bytes() - before;
}

// Collects LibTorch's warnings while it exists.
struct Warnings : c10::WarningHandler {
  void process(const c10::Warning& warning) override { text += warning.msg(); }

  std::string text;
  c10::WarningUtils::WarningHandlerGuard guard{this};
};

class OffloadTest : public ::testing::Test {
 protected:
  using Run = std::function<Tensors(const Side&)>;

  void SetUp() override {
    if (!find_test_device()) GTEST_SKIP() << "there is no GPU";
    torch::manual_seed(0);
  }

  // A device holds three quarters of a Stack.
  Config config_with(Bytes host_budget) const {
    Config made = config_in(dir, host_budget);
    made.device_budget = Bytes::kib(96);
    return made;
  }

  static Tensors run_on(const Side& side, const Run& run) {
    torch::manual_seed(0);
    return run(side);
  }

  // Under a budget that makes Spillway's side spill.
  void expect_same_as_plain(const Run& run, double tolerance = 2e-5) {
    expect_close(run_on({offload}, run), run_on({}, run), tolerance);
    EXPECT_GT(offload.stats().disk_read_bytes, 0);
    EXPECT_LE(offload.stats().host.peak_bytes, config.host_budget->count());
    EXPECT_LE(offload.stats().device.peak_bytes, config.device_budget->count());
    EXPECT_EQ(offload.stats().uploaded_bytes > 0, !test_device().is_cpu());
  }

  const ScratchDir dir;
  // Leases may hold 64 KiB of it, and a Stack has 130 KiB of weights.
  Config config = config_with(Bytes::kib(120));
  Offload offload{config};
};

}  // namespace spillway::testing
