// Unmodified modules and everyday training patterns, beside plain LibTorch.

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include "tests/libtorch/fixture.h"

namespace spillway::testing {
namespace {

template <typename Net>
Tensors train_twenty_steps(const Side& side, torch::Dtype dtype = torch::kFloat) {
  const auto model = std::make_shared<Net>();
  if (dtype != torch::kFloat) model->to(dtype);
  side.manage(*model);
  const auto optimizer = side.adamw(model->parameters());
  for (int step = 0; step < 20; ++step) {
    optimizer->zero_grad();
    model->loss().backward();
    side.clip(*optimizer, 0.1);
    optimizer->step();
  }
  return state_of(*model);
}

template <typename Net>
class StockModel : public OffloadTest {
 protected:
  void expect_placement_changes_nothing(const Run& run, StateFormat state = StateFormat::kExact) {
    Config large = config_with(Bytes::mib(64));
    large.state = state;
    const Offload roomy(large);
    const Tensors expected = run_on({roomy}, run);
    EXPECT_EQ(roomy.stats().disk_written_bytes, 0);
    for (int i = 0; i < 3; ++i) {
      Config tight = config_with(Bytes::kib(std::array{140, 220, 320}[i]));
      tight.state = state;
      tight.chunk_size = Bytes::kib(4 << i);
      tight.threads = 1 + 2 * i;
      tight.io_backend = i == 1 ? IoBackend::kThreads : IoBackend::kAuto;
      const Offload spilling(tight);
      expect_identical(run_on({spilling}, run), expected);
      EXPECT_GT(spilling.stats().disk_read_bytes, 0) << i;
      EXPECT_LE(spilling.stats().host.peak_bytes, tight.host_budget->count());
    }
  }
};
using StockModels = ::testing::Types<Transformer, ConvNet, Recurrent>;
TYPED_TEST_SUITE(StockModel, StockModels);

TYPED_TEST(StockModel, MatchesLibTorchsAdamWAfterTwentySteps) {
  this->config.host_budget = Bytes::kib(140);
  this->offload = Offload(this->config);
  this->expect_same_as_plain([](const Side& side) { return train_twenty_steps<TypeParam>(side); });
}

TYPED_TEST(StockModel, IsBitIdenticalAcrossBudgetsChunksBackEndsAndThreads) {
  this->expect_placement_changes_nothing(
      [](const Side& side) { return train_twenty_steps<TypeParam>(side); });
}

using Sgd = StockModel<Stack>;

TEST_F(Sgd, MatchesLibTorchsWithMomentumNesterovAndDecay) {
  using Options = torch::optim::SGDOptions;
  for (const Options& options :
       {Options(0.05), Options(0.05).momentum(0.9).dampening(0.2).weight_decay(0.01),
        Options(0.05).momentum(0.9).nesterov(true)}) {
    expect_same_as_plain([&](const Side& side) {
      const auto model = std::make_shared<Stack>();
      side.manage(*model);
      std::unique_ptr<torch::optim::Optimizer> optimizer;
      if (side.offload) {
        optimizer = std::make_unique<SGD>(model->parameters(), options, *side.offload);
      } else {
        optimizer = std::make_unique<torch::optim::SGD>(model->parameters(), options);
      }
      for (int step = 0; step < 5; ++step) take_step(*optimizer, *model);
      return state_of(*model);
    });
  }
}

using SixteenBits = StockModel<Stack>;

TEST_F(SixteenBits, AreBitIdenticalAcrossPlacementsToo) {
  for (const auto dtype : {torch::kBFloat16, torch::kHalf}) {
    expect_placement_changes_nothing(
        [&](const Side& side) { return train_twenty_steps<Stack>(side, dtype); });
  }
}

using CompactState = StockModel<Stack>;

TEST_F(CompactState, StaysNearExactStateAndIsBitIdenticalAcrossPlacements) {
  const Run run = [](const Side& side) { return train_twenty_steps<Stack>(side); };
  expect_placement_changes_nothing(run, StateFormat::kCompact);
  config.state = StateFormat::kCompact;
  const Tensors compact = run_on({Offload(config)}, run);
  const Tensors exact = run_on({offload}, run);
  expect_close(compact, exact, 3e-3);  // one of the twenty steps
  EXPECT_FALSE(compact[0].equal(exact[0]));
}

TEST_F(SixteenBits, FollowAnFp32MasterWhereTheyWouldNeverMoveAlone) {
  for (const auto dtype : {torch::kBFloat16, torch::kHalf}) {
    const auto weight = ones({30'000}, dtype).requires_grad_();
    AdamW optimizer({weight}, torch::optim::AdamWOptions(1.0 / 8192).weight_decay(0), offload);
    for (int step = 0; step < 64; ++step) {
      optimizer.zero_grad();
      weight.sum().backward();
      optimizer.step();
    }
    expect_identical({weight}, {torch::full({30'000}, 1 - 64.0 / 8192)});
  }
}

using Patterns = OffloadTest;

TEST_F(Patterns, AdamWithAmsgradGroupsAndAScheduler) {
  expect_same_as_plain([](const Side& side) {
    Stack model;
    const auto options = torch::optim::AdamOptions(1e-2).eps(1e-5).weight_decay(0.1).amsgrad(true);
    std::vector<torch::optim::OptimizerParamGroup> groups;
    groups.emplace_back(Tensors{});
    groups.emplace_back(
        model.layers[0]->parameters(),
        std::make_unique<torch::optim::AdamOptions>(torch::optim::AdamOptions(3e-3).eps(1e-5)));
    for (int i = 1; i < 7; ++i) groups.emplace_back(model.layers[i]->parameters());
    std::unique_ptr<torch::optim::Optimizer> optimizer;
    if (side.offload) {
      optimizer = std::make_unique<Adam>(groups, options, *side.offload);
    } else {
      optimizer = std::make_unique<torch::optim::Adam>(groups, options);
    }
    torch::optim::StepLR scheduler(*optimizer, 2, 0.5);
    for (int step = 0; step < 8; ++step) {
      if (step == 3) optimizer->add_param_group(model.layers[7]->parameters());
      optimizer->step([&] {
        model.zero_grad();
        auto loss = model.loss();
        loss.backward();
        return loss;
      });
      scheduler.step();
    }
    return state_of(model);
  });
}

TEST_F(Patterns, TiedFrozenUnusedAndReorderedParameters) {
  expect_same_as_plain([](const Side& side) {
    Stack model;
    model.layers[1]->weight.set_data(model.layers[0]->weight);   // two tensors on one storage
    model.register_parameter("again", model.layers[2]->weight);  // one tensor, listed twice
    model.register_parameter("empty", zeros({0}));
    model.layers[3]->weight.set_requires_grad(false);
    const auto optimizer = side.adamw(model.parameters());
    for (int step = 0; step < 10; ++step) {
      if (step == 4) model.layers[3]->weight.set_requires_grad(true);
      if (step == 6) model.layers[4]->weight.set_requires_grad(false);
      optimizer->zero_grad();
      auto x = model.batch();
      const auto order = torch::randperm(7);  // the last layer is never used
      for (int i = 0; i < 5; ++i) x = x + torch::tanh(model.layers[order[i].item<int>()](x));
      x.square().mean().backward();
      side.clip(*optimizer, 0.5);
      optimizer->step();
    }
    return state_of(model);
  });
}

TEST_F(Patterns, ViewsOfWeightsAndWeightsThatAreViews) {
  expect_same_as_plain([](const Side& side) {
    Tensors parameters;
    for (int i = 0; i < 4; ++i) {
      for (const auto& half : (randn({8192}) / 8).chunk(2)) {
        parameters.push_back(half.view({64, 64}).t().detach().requires_grad_());
      }
    }
    parameters.push_back(randn({64, 2}).select(1, 0).detach().requires_grad_());
    const auto optimizer = side.adamw(parameters);
    for (int step = 0; step < 6; ++step) {
      optimizer->zero_grad();
      auto x = randn({3, 64}) * parameters.back();
      for (int i = 0; i < 8; ++i) {
        const auto parts = parameters[i].split(32);
        x = torch::tanh(torch::cat({x.mm(parts[1].t()), x.mm(parts[0].flip(0).t())}, 1));
      }
      x.square().mean().backward();
      optimizer->step();
    }
    return clones_of(parameters);
  });
}

TEST_F(Patterns, WeightsAreReadClampedAndPrunedBetweenSteps) {
  expect_same_as_plain([](const Side& side) {
    Stack model;
    const auto optimizer = side.adamw(model.parameters());
    Tensors seen;
    for (int step = 0; step < 6; ++step) {
      take_step(*optimizer, model);
      const torch::NoGradGuard no_grad;
      seen.push_back(model.layers[7]->weight.norm());
      for (auto& parameter : model.parameters()) parameter.clamp_(-0.1, 0.1);
      model.layers[2]->weight.data().mul_(randn({64, 64}) > 0);
      model.layers[3]->weight[step].zero_();
    }
    for (auto& tensor : state_of(model)) seen.push_back(tensor);
    return seen;
  });
}

TEST_F(Patterns, PrunedBf16WeightsStayFiniteAndRestartFromZero) {
  Stack model;
  model.to(torch::kBFloat16);
  AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(1e-5), offload);
  take_step(optimizer, model);
  for (auto& parameter : model.parameters()) parameter.data().zero_();
  optimizer.param_groups()[0].options().set_lr(0);
  take_step(optimizer, model);
  for (const auto& parameter : model.parameters())
    EXPECT_EQ(parameter.count_nonzero().item<int>(), 0);
}

TEST_F(Patterns, GradientsShowWhatTheyWouldAtEveryMoment) {
  for (const bool set_to_none : {true, false}) {
    expect_same_as_plain([&](const Side& side) {
      Stack model;
      const auto optimizer = side.adamw(model.parameters());
      const auto& weight = model.layers[6]->weight;
      Tensors seen;
      for (int step = 0; step < 4; ++step) {
        for (int micro_batch = 0; micro_batch < 3; ++micro_batch) model.loss().backward();
        seen.push_back(weight.grad().clone());
        if (step == 1) weight.grad().mul_(10);
        if (step == 2) nn::utils::clip_grad_norm_(model.parameters(), 2);
        seen.push_back(torch::tensor(side.clip(*optimizer, 1)));
        if (step % 2 == 0) seen.push_back(weight.grad().clone());
        optimizer->step();
        seen.push_back(weight.grad());  // kept, and not copied
        optimizer->zero_grad(set_to_none);
        EXPECT_EQ(weight.grad().defined(), !set_to_none);
      }
      for (auto& tensor : state_of(model)) seen.push_back(tensor);
      return clones_of(seen);
    });
  }
}

TEST_F(Patterns, GradientsSetByHandStayTheUsersOwn) {
  expect_same_as_plain([](const Side& side) {
    Stack model;
    const auto optimizer = side.adamw(model.parameters());
    const auto flat = zeros({2, 64, 64});
    model.layers[0]->weight.mutable_grad() = flat[0].detach();
    model.layers[1]->weight.mutable_grad() = flat[1].detach();
    for (int step = 0; step < 3; ++step) {
      optimizer->zero_grad(/*set_to_none=*/false);
      model.loss().backward();
      model.layers[2]->weight.mutable_grad() = randn({64, 64}).t() / 100;
      side.clip(*optimizer, 0.1);
      optimizer->step();
    }
    Tensors seen = state_of(model);
    seen.push_back(flat);
    return seen;
  });
}

TEST_F(Patterns, WeightsAreAssignedAndEntriesOfTheStateErased) {
  expect_same_as_plain([](const Side& side) {
    Stack model;
    const auto optimizer = side.adamw(model.parameters());
    const Tensors weights = model.parameters();
    for (size_t step = 0; step < 4; ++step) {
      take_step(*optimizer, model);
      EXPECT_EQ(optimizer->state().size(), weights.size());
      optimizer->state().erase(weights[step].unsafeGetTensorImpl());
      weights[2].set_data(weights[2].detach() * 0.5);
    }
    EXPECT_EQ(thrown_by([&] { weights[2].data_ptr(); }).starts_with("spillway"),
              side.offload.has_value());
    return state_of(model);
  });
}

TEST_F(Patterns, ANonFiniteGradientSkipsTheStep) {
  Stack model;
  AdamW optimizer(model.parameters(), {}, offload);
  const Tensors before = state_of(model);
  (model.loss() * INFINITY).backward();
  EXPECT_FALSE(std::isfinite(optimizer.clip_grad_norm(1)));
  optimizer.step();
  EXPECT_TRUE(optimizer.last_step_skipped());
  expect_identical(state_of(model), before);
  take_step(optimizer, model);
  EXPECT_FALSE(optimizer.last_step_skipped());
}

TEST_F(Patterns, MicroBatchesAreSummedInFp32WhenAsked) {
  for (const bool in_fp32 : {false, true}) {
    config.accumulate_in_fp32 = in_fp32;
    const auto weight = zeros({30'000}, torch::kBFloat16).requires_grad_();
    const AdamW optimizer({weight}, {}, Offload(config));
    (weight.sum() * 256).backward();
    for (int i = 0; i < 8; ++i) (weight.sum() / 2).backward();
    expect_identical({weight.grad()}, {torch::full({30'000}, in_fp32 ? 260.0 : 256.0)});
  }
}

TEST_F(Patterns, LargeGradientsAndTheirNormAreTheSameOnAnyNumberOfLibTorchsThreads) {
  const int usual_threads = at::get_num_threads();
  const auto addends = torch::randn({3, 700'001}).to(torch::kBFloat16);
  config = config_with(Bytes::mib(32));
  config.chunk_size = Bytes::kib(512);
  for (const bool in_fp32 : {false, true}) {
    config.accumulate_in_fp32 = in_fp32;
    const auto terms = addends.to(in_fp32 ? torch::kFloat : torch::kBFloat16);
    const auto sum = terms[0] + terms[1] + terms[2];
    std::vector<double> norms;
    for (const int threads : {1, 2, 5}) {
      at::set_num_threads(threads);
      const auto weight = torch::zeros_like(addends[0]).requires_grad_();
      AdamW optimizer({weight}, {}, Offload(config));
      for (const auto& addend : addends.unbind()) weight.backward(addend);
      norms.push_back(optimizer.clip_grad_norm(1e9));
      expect_identical({weight.grad()}, {sum.to(torch::kBFloat16)});
    }
    EXPECT_THAT(norms, ::testing::Each(norms[0]));
    EXPECT_NEAR(norms[0], sum.to(torch::kDouble).norm().item<double>(), 1e-3);
  }
  at::set_num_threads(usual_threads);
}

TEST_F(Patterns, LoraOverAFrozenBaseThatIsWrittenOnce) {
  config.thresholds.lowest_tier = {Tier::kDisk, Tier::kHost, Tier::kHost, Tier::kHost};
  config.host_budget = Bytes::kib(140);
  offload = Offload(config);
  expect_same_as_plain([&](const Side& side) {
    Stack base(16);
    for (auto& parameter : base.parameters()) parameter.set_requires_grad(false);
    side.manage(base);
    const Tensors adapter = {(randn({64, 9}) / 8).requires_grad_(),
                             zeros({9, 64}).requires_grad_()};
    const auto optimizer = side.adamw(adapter);
    for (int step = 0; step < 20; ++step) {
      optimizer->zero_grad();
      const auto x = base.batch();
      base.forward(x + x.mm(adapter[0]).mm(adapter[1])).square().mean().backward();
      optimizer->step();
    }
    return clones_of(adapter);
  });
  // The adapter's two chunks may be written as they begin, and after each step.
  const uint64_t base_bytes = 16 * (64 * 64 + 64) * sizeof(float);
  EXPECT_LE(offload.stats().disk_written_bytes, base_bytes + (1 + 20) * (8 << 10));
}

TEST_F(Patterns, AFrozenTeacherAndAnEmaCopy) {
  expect_same_as_plain([](const Side& side) {
    Stack teacher;
    Stack student;
    Stack ema;
    side.manage(teacher);
    side.manage(ema);
    const auto optimizer = side.adamw(student.parameters());
    for (int step = 0; step < 6; ++step) {
      optimizer->zero_grad();
      const auto x = student.batch();
      const auto target = [&] {
        const c10::InferenceMode inference;
        return teacher.forward(x);
      }();
      torch::mse_loss(student.forward(x), target.clone()).backward();
      optimizer->step();
      const torch::NoGradGuard no_grad;
      torch::_foreach_lerp_(ema.parameters(), student.parameters(), 0.3);
    }
    return state_of(ema);
  });
}

TEST_F(Patterns, AGanWithTwoOptimizersAndAGradientPenalty) {
  expect_same_as_plain([](const Side& side) {
    Stack generator(4);
    Stack critic(4);
    const auto for_generator = side.adamw(generator.parameters());
    const auto for_critic = side.adamw(critic.parameters());
    for (int step = 0; step < 6; ++step) {
      const auto fake = generator.forward(generator.batch());
      const auto real = critic.batch().requires_grad_();
      const auto score = critic.forward(real).mean();
      const auto slope = torch::autograd::grad({score}, {real}, {}, true, true)[0];
      for_critic->zero_grad();
      (critic.forward(fake.detach()).mean() - score + slope.square().sum()).backward();
      for_critic->step();
      for_generator->zero_grad();
      (-critic.forward(fake).mean()).backward();
      for_generator->step();
    }
    Tensors both = state_of(generator);
    for (auto& tensor : state_of(critic)) both.push_back(tensor);
    return both;
  });
}

TEST_F(Patterns, AStockOptimizerTrainsManagedWeightsBitForBit) {
  expect_same_as_plain(
      [](const Side& side) {
        Stack model;
        side.manage(model);
        torch::optim::SGD optimizer(model.parameters(),
                                    torch::optim::SGDOptions(0.1).momentum(0.9));
        for (int step = 0; step < 3; ++step) take_step(optimizer, model);
        return state_of(model);
      },
      0);
}

TEST_F(Patterns, PrefetchIsOnTrackAgainWithinAStepOfEvaluation) {
  Stack model(128);
  const Offload tight(config_with(Bytes::kib(768)));
  AdamW optimizer(model.parameters(), {}, tight);
  // Of the reads of one forward and backward pass, the share that prefetch had not asked for.
  const auto missed_in_step = [&] {
    const Stats before = tight.stats();
    optimizer.zero_grad();
    model.loss().backward();
    const Stats after = tight.stats();
    optimizer.step();
    tight.synchronize();
    return static_cast<double>(after.demand_read_bytes - before.demand_read_bytes) /
           static_cast<double>(after.disk_read_bytes - before.disk_read_bytes);
  };
  // An upload reads ahead within its own tensor, which has four chunks.
  EXPECT_GT(missed_in_step(), test_device().is_cpu() ? 0.5 : 0.25) << "nothing is known at first";
  missed_in_step();
  EXPECT_LT(missed_in_step(), 0.2);
  {
    const torch::NoGradGuard no_grad;
    for (int batch = 0; batch < 5; ++batch) model.loss();
  }
  missed_in_step();
  EXPECT_LT(missed_in_step(), 0.2);
}

}  // namespace
}  // namespace spillway::testing
