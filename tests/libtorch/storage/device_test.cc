// What only a model on a device needs: getting there, streams, and sharing the card.

#include <c10/core/StreamGuard.h>

#include "libtorch/storage/devices.h"
#include "tests/libtorch/fixture.h"
#include "tests/support/safetensors_file.h"
#include "tests/tier/device/back_end.h"
#include "tier/device/device.h"

namespace spillway::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr int64_t kMib = 1 << 20;

class OnDevice : public OffloadTest {
 protected:
  ~OnDevice() override { EXPECT_EQ(back_end::take_violations(), ""); }

  static tier::DeviceMemory card() {
    return libtorch::check(libtorch::check(tier::open_device(test_device().index()))->memory());
  }
  static torch::Tensor bytes(uint64_t count) {
    return torch::empty({static_cast<int64_t>(count)},
                        torch::dtype(torch::kByte).device(test_device()));
  }
  // Leaves about that much of the card free.
  static torch::Tensor fill_card_but(uint64_t free_bytes) {
    libtorch::empty_cache(test_device());
    return bytes(card().free_bytes - free_bytes);
  }
  // 4 MiB of weights for each layer, on the CPU.
  static nn::Sequential deep_model(int layers) {
    nn::Sequential model;
    for (int i = 0; i < layers; ++i) model->push_back(nn::Linear(1024, 1024));
    return model;
  }
  static void train(nn::Sequential& model, AdamW& optimizer, int steps) {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      model->forward(randn({2, 1024})).square().mean().backward();
      optimizer.step();
    }
  }
};

TEST_F(OnDevice, OffloadNamesTheDeviceThatItUses) {
  EXPECT_EQ(offload.device(test_device().index()), test_device());
  EXPECT_NE(offload.stats().device_name, "");
}

TEST_F(OnDevice, AModelLargerThanTheCardGetsThereWithItsValuesAndTrains) {
  const auto make = [] { return deep_model(24); };
  const Tensors expected = state_of(*make());
  const Offload sharing(config_in(dir, Bytes::mib(16)));
  ASSERT_EQ(sharing.device(test_device().index()), test_device());
  Stack().loss().backward();  // loads the kernels, which takes memory on a real card
  // Filling the card makes any Offload give up what it has there, which is taken too.
  Tensors others = {fill_card_but(128 * kMib)};
  while (card().free_bytes > 72 * kMib) others.push_back(fill_card_but(64 * kMib));
  EXPECT_THROW(make()->to(test_device()), c10::OutOfMemoryError);

  torch::manual_seed(0);
  nn::Sequential model = sharing.build(make, {.device = test_device()});
  const Tensors weights = model->parameters();
  for (size_t i = 0; i < weights.size(); ++i) {
    EXPECT_EQ(weights[i].device(), test_device());
    EXPECT_TRUE(weights[i].cpu().equal(expected[i])) << i;
  }
  AdamW optimizer(weights, {}, sharing);
  train(model, optimizer, 2);
  EXPECT_FALSE(weights[0].cpu().equal(expected[0]));
}

TEST_F(OnDevice, APlanPutsBackWhatBackwardWrites) {
  Stack model;
  AdamW optimizer(model.parameters(), {}, offload);
  const torch::Tensor calls = ones({1});
  const Plan plan = offload.plan([&] {
    const torch::Tensor loss = model.loss();
    loss.register_hook([&](const torch::Tensor& /*gradient*/) { calls.add_(1); });
    loss.backward();
    optimizer.step();
  });
  EXPECT_TRUE(plan.fits);
  EXPECT_EQ(calls.item<float>(), 1);
}

TEST_F(OnDevice, RecurrentModulesAndTensorsMadeThereAreMovedToo) {
  expect_same_as_plain([](const Side& side) {
    const auto make = [] {
      auto model = std::make_shared<Recurrent>(/*place=*/false);
      model->register_buffer("table", ones({20'000}));
      return model;
    };
    const auto model = side.offload ? side.offload->build(make, {.device = test_device()}) : make();
    if (!side.offload) model->to(test_device());
    const auto optimizer = side.adamw(model->parameters());
    for (int step = 0; step < 3; ++step) take_step(*optimizer, *model);
    return state_of(*model);
  });
}

TEST_F(OnDevice, AManagedModelStaysManagedThroughItsOwnTo) {
  expect_same_as_plain([](const Side& side) {
    Recurrent model(/*place=*/false);
    const auto optimizer = side.adamw(model.parameters());
    for (int step = 0; step < 3; ++step) {
      model.to(torch::kCPU);
      model.to(test_device());
      take_step(*optimizer, model);
    }
    for (const torch::Tensor& parameter : model.parameters()) {
      EXPECT_EQ(parameter.device(), test_device());
      EXPECT_EQ(thrown_by([&] { parameter.data_ptr(); }) != "nothing was thrown",
                side.offload.has_value());
    }
    return state_of(model);
  });
}

TEST_F(OnDevice, WeightsLoadStraightIntoTheStore) {
  const auto values = torch::randn({300, 300});
  write_safetensors(dir.path() / "model.safetensors",
                    {{"weight",
                      "F32",
                      {300, 300},
                      {static_cast<const char*>(values.const_data_ptr()), values.nbytes()}}});
  nn::Linear layer(nn::LinearOptions(300, 300).bias(false));
  config.device_budget = Bytes::mib(1);
  const Offload small_host(config);
  layer->to(test_device(), torch::kBFloat16);
  small_host.manage(layer);
  load_safetensors(dir.path(), *layer);
  EXPECT_EQ(small_host.stats().uploaded_bytes + small_host.stats().downloaded_bytes, 0);
  expect_identical({layer->weight}, {values.to(torch::kBFloat16)});
}

TEST_F(OnDevice, ForwardAndBackwardFollowAStreamThatIsLateAndNotTheDefault) {
  expect_same_as_plain([](const Side& side) {
    const c10::StreamGuard on_side_stream(
        c10::impl::VirtualGuardImpl(test_device().type()).getNewStream(test_device()));
    const auto dawdle = [] { back_end::dawdle(libtorch::current_stream(test_device()), 5ms); };
    Stack model;
    const auto optimizer = side.adamw(model.parameters());
    for (int step = 0; step < 3; ++step) {
      optimizer->zero_grad();
      auto x = model.batch();
      for (auto& layer : model.layers) {
        dawdle();
        x = x + torch::tanh(layer(x));
        x.register_hook([&](const torch::Tensor& /*gradient*/) { dawdle(); });
      }
      x.square().mean().backward();
      optimizer->step();
    }
    Tensors state = state_of(model);
    back_end::finish(libtorch::current_stream(test_device()));
    return state;
  });
}

TEST_F(OnDevice, SpillwayTakesTheFreeCardAndGivesItBackBeforeLibTorchRunsOut) {
  Stack().loss().backward();
  const torch::Tensor others = fill_card_but(200 * kMib + card().total_bytes / 32);  // its margin
  const Offload sharing(config_in(dir, Bytes::mib(64)));
  nn::Sequential model = sharing.build([] { return deep_model(16); }, {.device = test_device()});
  AdamW optimizer(model->parameters(), {}, sharing);
  train(model, optimizer, 3);
  const uint64_t held_bytes = sharing.stats().device.used_bytes;
  ASSERT_GE(held_bytes, 64 * kMib);

  const torch::Tensor spike = bytes(card().free_bytes + 24 * kMib);
  EXPECT_LE(sharing.stats().device.used_bytes, held_bytes - 24 * kMib);
  train(model, optimizer, 2);
  EXPECT_EQ(sharing.stats().steps, 5);
}

TEST_F(OnDevice, AModelCanBePartlyOnTheCpu) {
  expect_same_as_plain([](const Side& side) {
    Stack model;
    model.layers[0]->to(torch::kCPU);
    const auto optimizer = side.adamw(model.parameters());
    for (int step = 0; step < 4; ++step) {
      optimizer->zero_grad();
      auto x = here(model.layers[0](torch::randn({5, 64})));
      for (size_t i = 1; i < model.layers.size(); ++i) x = x + torch::tanh(model.layers[i](x));
      x.square().mean().backward();
      optimizer->step();
    }
    return state_of(model);
  });
}

TEST_F(OnDevice, ACopyThatWouldNotBlockEndsWithinTheLeaseOfItsHostMemory) {
  const auto values = torch::randn({3000});
  const auto on_host = values.clone();
  ASSERT_EQ(offload.device(test_device().index()), test_device());
  offload.manage(on_host);
  back_end::dawdle(libtorch::current_stream(test_device()), 50ms);
  const auto up = on_host.to(test_device(), /*non_blocking=*/true);
  on_host.zero_();
  expect_identical({up}, {values});
  back_end::dawdle(libtorch::current_stream(test_device()), 50ms);
  on_host.copy_(up, /*non_blocking=*/true);
  expect_identical({on_host}, {values});
}

TEST_F(OnDevice, ThePlanNamesADeviceBudgetThatWorks) {
  const auto plan_under = [](const Config& tried) {
    const Offload own(tried);
    nn::Conv1d layer = own.build([] { return nn::Conv1d(300, 300, 1); }, {.device = test_device()});
    AdamW optimizer(layer->parameters(), {}, own);
    const Plan plan = own.plan([&] {
      layer(randn({2, 300, 1})).sum().backward();
      optimizer.step();
    });
    EXPECT_LE(own.stats().device.peak_bytes, tried.device_budget->count());
    return plan;
  };
  const Plan refused = plan_under(config);
  EXPECT_THAT(refused.problem,
              AllOf(HasSubstr("weight, with bias, needs"), HasSubstr("device budget is 96 KiB")));

  config.device_budget = suggested("device_budget", refused.problem);
  const Plan plan = plan_under(config);
  EXPECT_EQ(plan.problem, "");
  EXPECT_EQ(plan.device.min_budget, refused.device.min_budget);
  EXPECT_NEAR(plan.device.min_budget.count(), config.device_budget->count(), 1024);
  EXPECT_GT(plan.device.outside_bytes, 0);
}

}  // namespace
}  // namespace spillway::testing
