// Interleaved micro-batches beside the plain loop, which they have to match to the bit.

#include "tests/libtorch/fixture.h"

namespace spillway::testing {
namespace {

class Interleave : public OffloadTest {
 protected:
  static constexpr size_t kCount = 4;

  struct Outcome {
    Tensors state;  // the losses, and then the model's tensors
    Stats before_last_step;
    Stats stats;

    uint64_t in_last_step(uint64_t Stats::* count) const {
      return stats.*count - before_last_step.*count;
    }
  };

  void SetUp() override {
    OffloadTest::SetUp();
    config = config_with(Bytes::kib(256));
    config.device_budget = Bytes::kib(192);
    config.log_length = 1;
  }

  template <typename Make, typename Loss>
  Outcome train(bool interleaved, const Make& make, const Loss& loss) const {
    torch::manual_seed(0);
    const Offload own(config);
    auto model = make();
    own.manage(*model);
    AdamW optimizer(model->parameters(), {}, own);
    const auto work = [&](size_t /*index*/) {
      const torch::Tensor value = loss(*model);
      value.backward();
      return value.detach();
    };
    Outcome outcome;
    for (int step = 0; step < 3; ++step) {
      own.synchronize();
      outcome.before_last_step = own.stats();
      optimizer.zero_grad(/*set_to_none=*/step != 1);
      // The second call finds gradients that have values.
      for (int call = 0; call < (step == 1 ? 2 : 1); ++call) {
        Tensors losses = interleaved ? own.interleave(kCount, work) : Tensors();
        while (losses.size() < kCount) losses.push_back(work(losses.size()));
        outcome.state.push_back(torch::stack(losses));
      }
      optimizer.clip_grad_norm(1);
      optimizer.step();
    }
    own.synchronize();
    outcome.stats = own.stats();
    for (const torch::Tensor& tensor : state_of(*model)) outcome.state.push_back(tensor);
    return outcome;
  }

  // Returns the interleaved run.
  template <typename Make, typename Loss>
  Outcome expect_as_plain(const Make& make, const Loss& loss) const {
    const Outcome plain = train(false, make, loss);
    Outcome found = train(true, make, loss);
    expect_identical(found.state, plain.state);
    EXPECT_EQ(found.stats.group_size, kCount);
    EXPECT_LT(found.in_last_step(&Stats::disk_read_bytes),
              plain.in_last_step(&Stats::disk_read_bytes) * 4 / 5);
    EXPECT_LE(found.stats.host.peak_bytes, config.host_budget->count());
    EXPECT_LE(found.stats.device.peak_bytes, config.device_budget->count());
    return found;
  }

  static auto deep_stack() { return std::make_shared<Stack>(32); }
  static torch::Tensor own_loss(Model& model) { return model.loss(); }
};

TEST_F(Interleave, EachWeightGoesUpOnceAPassAndEachGradientComesDownOnce) {
  const Outcome found = expect_as_plain(deep_stack, own_loss);
  if (test_device().is_cpu()) return;
  const auto moved = [&](Role role, uint64_t Traffic::* way) {
    return found.stats.device.traffic_by_role[role].*way -
           found.before_last_step.device.traffic_by_role[role].*way;
  };
  const uint64_t bytes = 32 * (Stack::kWidth + 1) * Stack::kWidth * sizeof(float);
  EXPECT_LE(moved(Role::kParameter, &Traffic::bytes_in), 2 * bytes);
  EXPECT_EQ(moved(Role::kGradient, &Traffic::bytes_out), bytes);
}

TEST_F(Interleave, SixteenBitGradientsAreSummedAsTheHostWould) {
  for (const bool in_fp32 : {false, true}) {
    config.accumulate_in_fp32 = in_fp32;
    const auto make = [] {
      const auto model = std::make_shared<Stack>(48);
      model->to(torch::kBFloat16);
      return model;
    };
    expect_as_plain(make, own_loss);
  }
}

torch::Tensor recomputed_loss(Stack& model, double dropout) {
  torch::Tensor x = model.batch();
  for (nn::Linear& layer : model.layers) {
    const auto block = [&layer, dropout](const torch::Tensor& in) {
      return in + torch::tanh(layer(torch::dropout(in, dropout, /*train=*/true)));
    };
    x = recompute(block, x);
  }
  return x.square().mean();
}

TEST_F(Interleave, RecomputationChangesNothing) {
  expect_as_plain(deep_stack, [](Stack& model) { return recomputed_loss(model, 0); });
}

TEST_F(Interleave, DropoutIsTheSameForAnyBudgetAndWithRecomputation) {
  const auto kept = [](Stack& model) {
    torch::Tensor x = model.batch();
    for (nn::Linear& layer : model.layers)
      x = x + torch::tanh(layer(torch::dropout(x, 0.25, /*train=*/true)));
    return x.square().mean();
  };
  const auto recomputed = [](Stack& model) { return recomputed_loss(model, 0.25); };
  const Outcome tight = train(true, deep_stack, recomputed);
  EXPECT_EQ(tight.stats.group_size, kCount);
  config.host_budget = config.device_budget = Bytes::mib(8);
  config.spill_activations = false;
  expect_identical(train(true, deep_stack, kept).state, tight.state);
}

TEST_F(Interleave, RunningStatisticsKeepTheirOrder) {
  const auto make = [] {
    nn::Sequential layers;
    for (int i = 0; i < 32; ++i)
      layers->extend(*nn::Sequential(nn::Linear(64, 64), nn::BatchNorm1d(64)));
    layers->to(test_device());
    return layers.ptr();
  };
  expect_as_plain(
      make, [](nn::SequentialImpl& model) { return model.forward(randn({4, 64})).tanh().mean(); });
}

TEST_F(Interleave, ATiledWeightThatIsUsedTwiceBesideOthers) {
  config.tile_size = Bytes::kib(20);
  const auto make = [] {
    const auto model = deep_stack();
    model->register_parameter("table", randn({100, Stack::kWidth}));
    return model;
  };
  expect_as_plain(make, [](Stack& model) {
    const torch::Tensor table = model.named_parameters()["table"];
    const torch::Tensor x = model.forward(torch::embedding(table, randint(100, {5})));
    return torch::linear(x, table).square().mean();
  });
}

TEST_F(Interleave, AnExceptionEndsThemAllAndLeavesNothingLeased) {
  const Offload own(config);
  const auto model = deep_stack();
  AdamW optimizer(model->parameters(), {}, own);
  std::vector<size_t> ended;
  const auto work = [&](size_t index) {
    const torch::Tensor loss = model->loss();
    const TensorLease lease = own.lease(model->layers[0]->weight, Access::kRead);
    if (index == 2) throw std::out_of_range("the third");
  };
  const auto whole = [&](size_t index) {
    work(index);
    model->loss().backward();
    ended.push_back(index);
  };
  EXPECT_THROW(own.interleave(kCount, whole), std::out_of_range);
  EXPECT_THAT(ended, ::testing::ElementsAre(0));
  optimizer.step();
  EXPECT_THAT(thrown_by([&] { own.interleave(1, [&](size_t) { optimizer.step(); }); }),
              ::testing::HasSubstr("can only run forward and backward"));
}

}  // namespace
}  // namespace spillway::testing
