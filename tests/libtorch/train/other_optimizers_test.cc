// LibTorch's own optimizers, and a user's, on managed parameters.

#include <torch/csrc/autograd/custom_function.h>
#include <torch/optim.h>

#include "tests/libtorch/fixture.h"

namespace spillway::testing {
namespace {

namespace optim = torch::optim;
using OtherOptimizers = OffloadTest;
using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)>;

template <typename Kind, typename Options>
MakeOptimizer maker(const Options& options) {
  return [options](const Tensors& all) { return std::make_unique<Kind>(all, options); };
}

std::vector<MakeOptimizer> makers() {
  return {maker<optim::Adagrad>(optim::AdagradOptions(1e-3).weight_decay(0.1)),
          maker<optim::Adam>(optim::AdamOptions().amsgrad(true)),
          maker<optim::AdamW>(optim::AdamWOptions()),
          maker<optim::RMSprop>(optim::RMSpropOptions(1e-3).momentum(0.9).centered(true)),
          maker<optim::SGD>(optim::SGDOptions(1e-2).momentum(0.9).weight_decay(0.1))};
}

template <typename... Kinds>
void set_weight_decay(optim::OptimizerOptions& options, double value) {
  const auto set = [value](auto* own) {
    if (own != nullptr) own->weight_decay(value);
  };
  (set(dynamic_cast<Kinds*>(&options)), ...);
}

uint64_t stored_bytes(const Offload& offload, Role role) {
  const Stats stats = offload.stats();
  return stats.host.bytes_by_role[role] + stats.disk.bytes_by_role[role];
}

TEST_F(OtherOptimizers, TheyGiveTheirOwnBitsWithGradientsAndStateInTheStore) {
  for (const MakeOptimizer& make : makers()) {
    const auto run = [&](const Side& side) {
      Stack model;
      side.manage(model);
      const auto optimizer = make(model.parameters());
      for (int step = 0; step < 3; ++step) take_step(*optimizer, model);
      for (const Role role : {Role::kGradient, Role::kOptimizerState}) {
        if (!side.offload) continue;
        EXPECT_GE(stored_bytes(offload, role), 8 * model.layers[0]->weight.nbytes());
      }
      return state_of(model);
    };
    expect_same_as_plain(run, 0);
  }
}

TEST_F(OtherOptimizers, ACheckpointResumesToTheBitAndAPlanLeavesNoTrace) {
  for (const MakeOptimizer& make : makers()) {
    const auto run = [&](const Side& side) {
      Stack model(4);
      side.manage(model);
      auto optimizer = make(model.parameters());
      optim::StepLR halving(*optimizer, 2, 0.5);
      optim::ReduceLROnPlateauScheduler on_plateau(*optimizer, {}, 0.5, /*patience=*/0);
      const auto step = [&] {
        take_step(*optimizer, model);
        halving.step();
        on_plateau.step(1);
      };
      if (side.offload) offload.plan(step);
      for (int i = 0; i < 3; ++i) step();
      optim::OptimizerOptions& options = optimizer->param_groups()[0].options();
      EXPECT_EQ(options.get_lr(), optimizer->defaults().get_lr() / 8);
      set_weight_decay<optim::AdagradOptions, optim::AdamOptions, optim::AdamWOptions,
                       optim::RMSpropOptions, optim::SGDOptions>(options, 0.25);
      if (side.offload) {
        save_checkpoint(dir.path() / "saved", model, *optimizer);
        take_step(*optimizer, model);
        optimizer = make(model.parameters());
        load_checkpoint(dir.path() / "saved", model, *optimizer);
      }
      for (int i = 0; i < 2; ++i) take_step(*optimizer, model);
      return state_of(model);
    };
    expect_same_as_plain(run, 0);
  }
}

TEST_F(OtherOptimizers, ACheckpointNamesWhatItCannotHoldOrLoad) {
  Stack model(2);
  optim::RMSprop saved(model.parameters());
  offload.manage(saved);
  take_step(saved, model);
  save_checkpoint(dir.path() / "saved", model, saved);
  optim::Adam other(model.parameters());
  EXPECT_THAT(thrown_by([&] { load_checkpoint(dir.path() / "saved", model, other); }),
              ::testing::HasSubstr("it is not of a torch::optim::Adam"));
  optim::LBFGS unknown(model.parameters());
  EXPECT_THAT(thrown_by([&] { save_checkpoint(dir.path() / "other", model, unknown); }),
              ::testing::HasSubstr("does not know the state of torch::optim::LBFGS"));
}

struct Doubling : torch::autograd::Function<Doubling> {
  static torch::Tensor forward(torch::autograd::AutogradContext* /*context*/,
                               const torch::Tensor& weights) {
    return weights * 2;
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, const Tensors& given) {
    return {given[0] * 2};
  }
};

TEST_F(OtherOptimizers, AParameterThatOnlyACustomFunctionUsesHasItsGradientInTheStore) {
  const torch::Tensor weights = ones({4096}).requires_grad_();
  offload.manage(weights);
  Doubling::apply(weights).sum().backward();
  EXPECT_THAT(thrown_by([&] { weights.grad().data_ptr(); }), ::testing::HasSubstr("offloaded"));
}

struct SignMomentum : optim::Optimizer {
  explicit SignMomentum(const Tensors& all)
      : Optimizer(all, std::make_unique<optim::SGDOptions>(0)), moments(all.size()) {}

  torch::Tensor step(LossClosure closure) override {
    torch::Tensor loss = closure();
    const torch::NoGradGuard no_grad;
    for (size_t i = 0; const torch::Tensor& weights : param_groups()[0].params()) {
      torch::Tensor& moment = moments[i++];
      moment = moment.defined() ? 0.9 * moment + weights.grad() : weights.grad().clone();
      weights.sub_(moment.sign(), 1e-3);
    }
    return loss;
  }

  Tensors moments;
};

TEST_F(OtherOptimizers, AUsersOwnIsStreamedWhenAsked) {
  const auto run = [&](const Side& side) {
    Stack model;
    side.manage(model);
    SignMomentum optimizer(model.parameters());
    for (int step = 0; step < 3; ++step) {
      streamed_step(optimizer, [&] {
        model.zero_grad();
        torch::Tensor loss = model.loss();
        loss.backward();
        return loss;
      });
    }
    EXPECT_EQ(
        thrown_by([&] { optimizer.moments[0].data_ptr(); }).find("offloaded") != std::string::npos,
        side.offload.has_value());
    return state_of(model);
  };
  expect_same_as_plain(run, 0);
}

}  // namespace
}  // namespace spillway::testing
