// spillway::recompute, beside the same code without it.

#include "tests/libtorch/fixture.h"

namespace spillway::testing {
namespace {

using ::testing::HasSubstr;
using torch::Tensor;

class Recompute : public OffloadTest {
 protected:
  // Two steps through blocks with dropout and batch norm. Ends with a draw, to show the generator.
  static Tensors train(const Side& side, bool recomputed, bool cast) {
    nn::ModuleList blocks;
    for (int i = 0; i < 3; ++i)
      blocks->push_back(nn::Sequential(nn::Linear(64, 64), nn::BatchNorm1d(64), nn::Dropout(0.3),
                                       nn::ReLU(true)));
    blocks->to(test_device());
    const auto optimizer = side.adamw(blocks->parameters());
    const auto block = [&](const Tensor& x, size_t i) {
      return x + blocks[i]->as<nn::Sequential>()->forward(x);
    };
    const auto pair = [&](const Tensor& x) {
      return std::tuple{recompute(block, recompute(block, x, 1), 2), x.sin()};
    };
    for (int step = 0; step < 2; ++step) {
      optimizer->zero_grad();
      std::optional<Autocast> autocast;
      if (cast) autocast.emplace();
      Tensor x = randn({16, 64});  // it needs no gradient, and the weights still get theirs
      x = recomputed ? recompute(block, x, 0) : block(x, 0);
      const auto [y, z] = recomputed ? recompute(pair, x)
                                     : std::tuple<Tensor, Tensor>{block(block(x, 1), 2), x.sin()};
      autocast.reset();
      (y * z * randn({16, 64})).sum().backward();
      optimizer->step();
    }
    Tensors seen = state_of(*blocks);
    seen.push_back(torch::rand({4}));
    return seen;
  }

  void expect_same_bits(bool cast) {
    config.spill_activations = true;
    for (const bool offloaded : {false, true}) {
      const auto run = [&](bool recomputed) {
        return run_on(offloaded ? Side{Offload(config)} : Side{},
                      [&](const Side& side) { return train(side, recomputed, cast); });
      };
      expect_identical(run(true), run(false));
    }
  }
};
using HostRecompute = Recompute;

TEST_F(Recompute, GivesTheSameBitsStatisticsAndRandomState) { expect_same_bits(/*cast=*/false); }
TEST_F(HostRecompute, ReplaysAutocast) { expect_same_bits(/*cast=*/true); }

TEST_F(Recompute, KeepsNothingAndRunsOnceMoreOnlyIfBackwardComes) {
  int calls = 0;
  c10::weak_intrusive_ptr<c10::StorageImpl> inner{c10::intrusive_ptr<c10::StorageImpl>()};
  const auto function = [&](const Tensor& x) {
    ++calls;
    const Tensor saved = x.tanh();
    inner = saved.storage().getWeakStorageImpl();
    return (saved * saved).sum();
  };
  const Tensor x = randn({8}).requires_grad_();
  const Tensor y = recompute(function, x);
  EXPECT_TRUE(inner.expired());
  const Tensor slope = torch::autograd::grad({y}, {x}, {}, true, /*create_graph=*/true)[0];
  slope.sum().backward();
  EXPECT_EQ(calls, 2);

  const Tensor plain = x.detach().requires_grad_();
  torch::autograd::grad({function(plain)}, {plain}, {}, true, true)[0].sum().backward();
  expect_identical({x.grad()}, {plain.grad()});
  const torch::NoGradGuard no_grad;
  EXPECT_FALSE(recompute(function, x).requires_grad());
}

TEST_F(Recompute, AFunctionMayRunABackwardPassOfItsOwn) {
  const auto penalty = [](const Tensor& x) {
    return torch::autograd::grad({x.sin().sum()}, {x}, {}, true, /*create_graph=*/true)[0]
        .square()
        .sum();
  };
  const Tensor x = randn({8}).requires_grad_();
  expect_identical(torch::autograd::grad({recompute(penalty, x)}, {x}),
                   torch::autograd::grad({penalty(x)}, {x}));
}

TEST_F(Recompute, AFunctionMayDependOnWhatItWrites) {
  const Tensor x = ones({8}).requires_grad_();
  const Tensor count = ones({8});
  recompute([&](const Tensor& in) { return in * count.add_(1).clone(); }, x).sum().backward();
  expect_identical({x.grad(), count}, {ones({8}) * 2, ones({8}) * 2});
}

TEST_F(Recompute, AFunctionOrAnInputThatChangesIsNamed) {
  const Tensor x = randn({8}).requires_grad_();
  int calls = 0;
  const Tensor longer =
      recompute([&](const Tensor& in) { return ++calls == 1 ? in.sin() : in.sin().sin(); }, x);
  EXPECT_THAT(thrown_by([&] { longer.sum().backward(); }),
              HasSubstr("saved 1 tensors the first time and 2 the second"));
  const Tensor shorter = recompute([&](const Tensor& in) { return in.slice(0, ++calls).sin(); }, x);
  EXPECT_THAT(thrown_by([&] { shorter.sum().backward(); }),
              HasSubstr("Float [5] the first time and Float [4]"));
  const Tensor input = x * 2;
  const Tensor stale = recompute([](const Tensor& in) { return in.exp(); }, input);
  input.add_(1);
  EXPECT_THAT(thrown_by([&] { stale.sum().backward(); }),
              HasSubstr("modified by an inplace operation"));
}

}  // namespace
}  // namespace spillway::testing
