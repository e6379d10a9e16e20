// Tensors that are saved for backward, autocast's copies of weights among them.

#include "tests/libtorch/fixture.h"

namespace spillway::testing {
namespace {

using ::testing::HasSubstr;

class Activations : public OffloadTest {
 protected:
  Offload spilling() const {
    Config made = config;
    made.spill_activations = true;
    return Offload(made);
  }
  static uint64_t stored_bytes(const Offload& of) {
    of.synchronize();
    const Stats stats = of.stats();
    return stats.host.bytes_by_role.activation + stats.disk.bytes_by_role.activation;
  }

  // Plain LibTorch goes first, while no Offload that spills exists.
  template <typename Made>
  void expect_same_gradients() {
    const Run run = [](const Side& side) {
      Made model;
      side.manage(model);
      const torch::Tensor loss = model.loss();
      EXPECT_TRUE(!side.offload || stored_bytes(*side.offload) > 0);
      loss.backward({}, /*retain_graph=*/true);
      loss.backward();
      EXPECT_TRUE(!side.offload || stored_bytes(*side.offload) == 0);
      Tensors seen = {loss};
      for (const auto& parameter : model.parameters()) seen.push_back(parameter.grad());
      return clones_of(seen);
    };
    const Tensors expected = run_on({}, run);
    config.host_budget = Bytes::kib(160);  // so that nothing is tiled
    // Some of a GPU's kernels add in any order.
    expect_close(run_on({spilling()}, run), expected, test_device().is_cuda() ? 1e-5 : 0);
  }
};
using HostActivations = Activations;

TEST_F(Activations, GiveTheSameBitsWhenTheySpill) {
  expect_same_gradients<Transformer>();
  expect_same_gradients<ConvNet>();
  expect_same_gradients<Recurrent>();
}

TEST_F(Activations, AStorageThatIsSavedTwiceIsStoredOnceAndOneThatIsKeptNever) {
  config.host_budget = config.device_budget = Bytes::mib(8);
  config.chunk_size = Bytes::kib(4);
  const Offload roomy = spilling();
  const torch::Tensor input = randn({64, 64}).requires_grad_();
  torch::Tensor sum;
  {
    const torch::Tensor twice = input.tanh();  // saved here, and as three views below
    sum = (twice * twice.t()).sum() + twice.slice(0, 8).sin().sum() + input.cos().sum();
  }
  (void)input.sin();  // what has been let go moves when something is next saved
  EXPECT_EQ(stored_bytes(roomy), input.nbytes());
  ASSERT_EQ(roomy.memory_report().saved_outside.size(), 1);
  EXPECT_EQ(roomy.memory_report().saved_outside[0].bytes, input.nbytes());
}

TEST_F(Activations, ChangingASavedTensorIsStillAnError) {
  const Offload on = spilling();
  const torch::Tensor input = randn({64, 64}).requires_grad_();
  const torch::Tensor loss = input.tanh().add_(1).sin().sum();
  EXPECT_THAT(thrown_by([&] { loss.backward(); }), HasSubstr("modified by an inplace operation"));
}

TEST_F(Activations, SecondDerivativesAndCustomFunctionsGetOrdinaryTensors) {
  struct Raw : torch::autograd::Function<Raw> {
    static torch::Tensor forward(torch::autograd::AutogradContext* context,
                                 const torch::Tensor& x) {
      context->save_for_backward({x * 2});
      return x * x;
    }
    static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& given) {
      const torch::Tensor saved = context->get_saved_variables()[0];
      EXPECT_NE(saved.data_ptr(), nullptr);
      return {given[0] * saved};
    }
  };
  const Run run = [](const Side& /*side*/) {
    const torch::Tensor x = randn({200, 200}).requires_grad_();
    const torch::Tensor y = Raw::apply(x.tanh()).sin().exp().sum();
    torch::autograd::grad({y}, {x}, {}, true, /*create_graph=*/true)[0].square().sum().backward();
    return clones_of({x.grad()});
  };
  const Tensors expected = run_on({}, run);
  const Offload on = spilling();
  expect_identical(run_on({on}, run), expected);
  EXPECT_GT(on.stats().disk_read_bytes, 0);
}

TEST_F(HostActivations, AreReadAheadInReverseAndTheNewestStayInMemory) {
  config.host_budget = Bytes::mib(4);
  const Offload on = spilling();
  Deep model(64);
  model.rows = 1024;  // 16 MiB in all
  on.manage(model);
  const torch::Tensor loss = model.loss();
  const Stats before = on.stats();
  loss.backward();
  const uint64_t read = on.stats().disk_read_bytes - before.disk_read_bytes;
  EXPECT_THAT(read, ::testing::AllOf(::testing::Gt(Bytes::mib(11).count()),
                                     ::testing::Lt(Bytes::mib(15).count())));
  EXPECT_LT(on.stats().demand_read_bytes - before.demand_read_bytes, read / 10);
}

TEST_F(HostActivations, ObeyTheLowestTierOfTheirRole) {
  config.thresholds.lowest_tier.activation = Tier::kHost;
  const Offload on = spilling();
  Deep model(16);
  EXPECT_THAT(thrown_by([&] { model.loss(); }), HasSubstr("lowest_tier keeps"));
  EXPECT_EQ(on.stats().disk_written_bytes, 0);
}

TEST_F(HostActivations, FourTimesTheBudgetTrainInUnderHalfTheMemory) {
  Deep model(64, 128);
  model.rows = 8192;  // 256 MiB
  const auto peak_of = [&](const Side& side) {
    const auto optimizer = side.adamw(model.parameters());
    rss_bytes();
    take_step(*optimizer, model);
    return process::peak_rss_bytes();
  };
  const uint64_t start = rss_bytes();
  const uint64_t plain = peak_of({}) - start;
  config.host_budget = Bytes::mib(64);
  EXPECT_LT(peak_of({spilling()}) - start, plain / 2);
}

using HostAutocast = Activations;

TEST_F(HostAutocast, GivesTheSameBitsAndKeepsNoCopy) {
  expect_same_as_plain(
      [](const Side& side) {
        Stack model;
        const auto optimizer = side.adamw(model.parameters());
        torch::Tensor loss;
        {
          const Autocast autocast;
          // Once through a composite, and once straight to a kernel.
          loss = model.forward(model.batch().requires_grad_())
                     .mm(model.layers[0]->weight)
                     .square()
                     .mean();
          EXPECT_EQ(loss.scalar_type(), torch::kBFloat16);
          EXPECT_TRUE(!side.offload || stored_bytes(*side.offload) == 0);
        }
        loss.backward();
        return clones_of({loss, model.layers[0]->weight.grad(), model.layers[7]->bias.grad()});
      },
      0);
}

TEST_F(HostAutocast, CopiesOfALargeModelStayWithinTheBudget) {
  const Offload tight(config_in(dir, Bytes::mib(8)));
  const auto model =
      tight.build([] { return std::make_shared<Deep>(256, 512); });  // 128 MiB in bf16
  model->rows = 2;
  AdamW optimizer(model->parameters(), {}, tight);
  const Autocast autocast;
  (void)model->layers[0]->as<nn::Linear>()->forward(randn({2, 512}));  // pages the kernels in
  torch::Tensor loss;
  EXPECT_LT(rss_growth([&] { loss = model->loss(); }), Bytes::mib(32).count());
}

TEST_F(HostAutocast, CastsEachTileOfATiledWeight) {
  expect_same_as_plain(
      [](const Side& side) {
        nn::Linear layer(200, 300);
        side.manage(*layer);
        const torch::Tensor x = randn({4, 200}).requires_grad_();
        const torch::Tensor y = [&] {
          const Autocast autocast;
          return layer(x);
        }();
        EXPECT_EQ(y.scalar_type(), torch::kBFloat16);
        (y * randn({4, 300})).sum().backward();
        EXPECT_EQ(layer->weight.grad().scalar_type(), torch::kFloat);
        return clones_of({y, x.grad(), layer->weight.grad()});
      },
      2e-2);
}

using LossScaling = OffloadTest;

TEST_F(LossScaling, ATiedWeightIsUnscaledOnce) {
  const torch::Tensor weight = ones({8}).requires_grad_();
  AdamW optimizer(Tensors{weight, weight}, {}, offload);
  (weight * 1024).sum().backward();
  optimizer.unscale_grad(1024);
  expect_identical({weight.grad()}, {ones({8})});
}

TEST_F(LossScaling, ChangesNoBitAndBacksOffAfterAnOverflow) {
  enum class Unscaling { kNone, kOwn, kStock };
  const auto train = [&](Unscaling how) {
    return run_on({offload}, [&](const Side& /*side*/) {
      nn::Sequential model(nn::Linear(64, 400), nn::Tanh(),
                           nn::Linear(400, 8));  // the first is tiled
      model->to(test_device());
      AdamW optimizer(model->parameters(), {}, offload);
      const torch::Tensor x = randn({4, 64});
      double scale = how == Unscaling::kNone ? 1 : 0x1p120;
      int skipped = 0;
      for (int taken = 0; taken < 3;) {
        optimizer.zero_grad();
        (model->forward(x).square().sum() * 1e6 * scale).backward();
        if (how == Unscaling::kStock) {
          torch::Tensor overflowed = zeros({1});
          Tensors gradients;
          for (const auto& parameter : model->parameters()) gradients.push_back(parameter.grad());
          at::_amp_foreach_non_finite_check_and_unscale_(gradients, overflowed, ones({1}) / scale);
          EXPECT_EQ(overflowed.item<float>(), scale > 0x1p100 ? 1 : 0);
        } else {
          optimizer.unscale_grad(scale);
        }
        optimizer.clip_grad_norm(1.0);
        optimizer.step();
        if (optimizer.last_step_skipped()) scale /= 0x1p100;
        ++(optimizer.last_step_skipped() ? skipped : taken);
      }
      EXPECT_EQ(skipped, how == Unscaling::kNone ? 0 : 1);
      EXPECT_THAT(thrown_by([&] { optimizer.unscale_grad(0); }), HasSubstr("the loss scale is 0"));
      return state_of(*model);
    });
  };
  const Tensors unscaled = train(Unscaling::kNone);
  expect_identical(train(Unscaling::kOwn), unscaled);
  expect_identical(train(Unscaling::kStock), unscaled);
}

}  // namespace
}  // namespace spillway::testing
