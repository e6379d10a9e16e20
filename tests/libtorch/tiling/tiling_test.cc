// Weights that are several times the budget, beside plain LibTorch.

#include <torch/nn/utils/rnn.h>

#include "tests/libtorch/fixture.h"

namespace spillway::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using torch::Tensor;
using OfWeight = std::function<Tensor(const Tensor&)>;
using NamedCases = std::vector<std::pair<const char*, OfWeight>>;

class Tiling : public OffloadTest {
 protected:
  // 234 KiB, under budgets of 120 and 96.
  static Tensor weight_on(const Side& side, Sizes sizes = {300, 200}) {
    const Tensor weight = (randn(sizes) / 8).requires_grad_();
    if (side.offload) side.offload->manage(weight);
    return weight;
  }

  // The result, and the weight's gradient if there is one.
  void expect_same(const NamedCases& cases, Sizes sizes = {300, 200}, double tolerance = 2e-5) {
    for (const auto& [name, of_weight] : cases) {
      SCOPED_TRACE(name);
      const Run run = [&, &call = of_weight](const Side& side) {
        const Tensor weight = weight_on(side, sizes);
        const Tensor result = call(weight);
        if (!result.requires_grad()) return clones_of({result});
        (result * randn(result.sizes())).sum().backward();
        return clones_of({result, weight.grad()});
      };
      expect_close(run_on({offload}, run), run_on({}, run), tolerance);
    }
    EXPECT_LE(offload.stats().host.peak_bytes, config.host_budget->count());
    offload.synchronize();  // a copy in flight keeps its tensor
    const PerRole<uint64_t> left = offload.stats().disk.bytes_by_role;
    EXPECT_EQ(left.parameter + left.gradient + left.activation, 0);
  }
};
using HostTiling = Tiling;

// The product, followed by the gradient of its other operand.
Tensor with_other(Sizes sizes, const OfWeight& product) {
  const Tensor other = randn(sizes).requires_grad_();
  const Tensor result = product(other);
  const Tensor slope =
      torch::autograd::grad({result.square().sum() / 64}, {other}, {}, /*retain_graph=*/true)[0];
  return torch::cat({result.flatten(), slope.flatten()});
}

TEST_F(Tiling, ProductsInEveryFormAndOnViews) {
  expect_same({
      {"linear",
       [](const Tensor& w) {
         return with_other({2, 3, 200},
                           [&](const Tensor& x) { return torch::linear(x, w, randn({300})); });
       }},
      {"a vector", [](const Tensor& w) { return torch::linear(randn({200}), w); }},
      {"no rows", [](const Tensor& w) { return torch::linear(randn({0, 200}), w); }},
      {"mm",
       [](const Tensor& w) {
         return with_other({4, 300}, [&](const Tensor& x) { return x.mm(w); });
       }},
      {"on the left",
       [](const Tensor& w) {
         return with_other({200, 4}, [&](const Tensor& x) { return w.mm(x); });
       }},
      {"batches on the right", [](const Tensor& w) { return w.matmul(randn({3, 200, 2})); }},
      {"times a vector", [](const Tensor& w) { return w.matmul(randn({200})); }},
      {"flat", [](const Tensor& w) { return w.view(-1).matmul(randn({60'000, 2}) / 16); }},
      {"addmm",
       [](const Tensor& w) {
         return with_other({300}, [&](const Tensor& b) {
           return torch::addmm(b, randn({4, 200}), w.t(), 0.5, 2);
         });
       }},
      {"some rows", [](const Tensor& w) { return torch::linear(randn({4, 200}), w.chunk(3)[1]); }},
      {"some columns",
       [](const Tensor& w) { return torch::linear(randn({4, 50}), w.slice(1, 20, 120, 2)); }},
      {"twice", [](const Tensor& w) { return torch::linear(randn({4, 200}), w).tanh().mm(w); }},
      {"with a part of itself", [](const Tensor& w) { return w.slice(0, 0, 3).mm(w.t()); }},
      {"scaled first",
       [](const Tensor& w) { return torch::linear(randn({4, 200}), w * randn({300, 1})); }},
  });
  expect_same({{"rows longer than a tile",
                [](const Tensor& w) {
                  return with_other({2, 20'000},
                                    [&](const Tensor& x) { return torch::linear(x / 16, w); });
                }}},
              {3, 20'000});
}

TEST_F(Tiling, ACustomFunctionThatReturnsAViewKeepsItsBackward) {
  struct Reversal : torch::autograd::Function<Reversal> {
    static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& w) {
      return w.view_as(w);
    }
    static Tensors backward(torch::autograd::AutogradContext* /*context*/, const Tensors& given) {
      return {-given[0]};
    }
  };
  expect_same({{"reversed", [](const Tensor& w) {
                  return torch::linear(randn({4, 200}), Reversal::apply(w));
                }}});
}

TEST_F(Tiling, Lookups) {
  const auto rows = [] { return here(torch::tensor({{7, 299, 7}, {0, 8, 150}})); };
  expect_same({
      {"embedding", [&](const Tensor& w) { return torch::embedding(w, rows()); }},
      {"padding and frequency",
       [&](const Tensor& w) { return torch::embedding(w, rows().to(torch::kInt), 8, true); }},
      {"nothing", [&](const Tensor& w) { return torch::embedding(w, rows().slice(0, 0, 0)); }},
      {"every row",
       [](const Tensor& w) { return torch::embedding(w, here(torch::randperm(300))); }},
      {"index_select",
       [&](const Tensor& w) { return w.slice(1, 3, 90).index_select(0, rows().flatten()); }},
      {"tied to a head",
       [&](const Tensor& w) { return torch::linear(torch::embedding(w, rows()), w); }},
  });
}

TEST_F(Tiling, ALookupReadsOnlyTheChunksThatHoldItsRows) {
  const Tensor table = weight_on({offload}, {20'000, 64});
  const uint64_t before = offload.stats().disk_read_bytes;
  (void)torch::embedding(table, here(torch::tensor({5000, 5001, 9000, 5000, 15'000})));
  EXPECT_EQ(offload.stats().disk_read_bytes - before, 3 * offload.stats().chunk_bytes);
}

TEST_F(Tiling, ElementWiseOperationsAndCopies) {
  expect_same({
      {"a penalty", [](const Tensor& w) { return (w.square() + 0.1 * w.abs()).mean(); }},
      {"broadcast",
       [](const Tensor& w) {
         return with_other({200}, [&](const Tensor& x) { return (w * x).tanh().sum(0); });
       }},
      {"transposed", [](const Tensor& w) { return (w.t() - randn({200, 300})).sigmoid().sum(1); }},
      {"masks",
       [](const Tensor& w) { return torch::where(w > 0, w, 0.1).masked_fill(w < -0.2, 3).sum(0); }},
      {"clone", [](const Tensor& w) { return w.clone().slice(0, 100, 103); }},
      {"dtypes",
       [](const Tensor& w) {
         return w.detach().to(torch::kHalf).to(torch::kDouble).sum(1).to(torch::kFloat);
       }},
      {"one element", [](const Tensor& w) { return w[17][3] * w[299][199].item<float>(); }},
      {"a small view in any operation",
       [](const Tensor& w) { return w.slice(0, 5, 9).softmax(0).cumsum(1); }},
      {"like",
       [](const Tensor& w) {
         return (torch::full_like(w, 2) * w + torch::ones_like(w)).sum(1) / 16;
       }},
      {"in place",
       [](const Tensor& w) {
         const torch::NoGradGuard no_grad;
         w.mul_(w).clamp_(0.001, 0.1).add_(randn({300, 1}), 0.5).slice(1, 0, 200, 3).zero_();
         w[4].fill_(2);
         w.slice(0, 290).copy_(w.slice(0, 0, 10));
         torch::_foreach_mul_({w}, 3.0);
         return w.detach();
       }},
  });
}

TEST_F(Tiling, Reductions) {
  expect_same(
      {
          {"sum",
           [](const Tensor& w) {
             return w.sum() + w.sum(0).square().mean() + w.t().sum({0}, true).mean();
           }},
          {"mean",
           [](const Tensor& w) { return w.view({10, 30, 200}).mean(at::IntArrayRef{0, -1}); }},
          {"norms",
           [](const Tensor& w) {
             return w.norm() + w.norm(1, 1) / 16 + w.norm(3) + w.norm(INFINITY);
           }},
          {"spread", [](const Tensor& w) { return w.std() + w.var(0) + w.std({1}, false).mean(); }},
          {"ties", [](const Tensor& w) { return w.clamp(-0.3, 0.3).amax(0) + w.max() - w.min(); }},
          {"with indices",
           [](const Tensor& w) { return std::get<0>(w.max(0)) * std::get<1>(w.min(0)) / 300; }},
          {"argmax", [](const Tensor& w) { return w.argmax(1) + w.argmin() + w.t().argmax(); }},
          {"counts",
           [](const Tensor& w) {
             return (w > 0.3).any(0) + (w > -0.4).all() * 2 + w.relu().count_nonzero(Sizes{0}) +
                    (w > 0).sum();
           }},
          {"prod", [](const Tensor& w) { return (1 + w / 16).prod(0); }},
      },
      {300, 200}, 1e-4);

  const Tensor weight = weight_on({offload}).detach();
  const Tensor other = weight.clone();
  EXPECT_TRUE(weight.equal(other));
  other[299][199] += 1e-3;
  EXPECT_FALSE(weight.equal(other));
  EXPECT_TRUE(weight.allclose(other, 0, 2e-3));
  other[150][0] = NAN;
  EXPECT_TRUE(other.max().isnan().item<bool>());
}

TEST_F(Tiling, RecurrentLayersOfEveryKind) {
  // The state from a module's forward pass, and its parameters' gradients.
  const auto expect_alike = [&](const auto& make, const auto& forward) {
    expect_same_as_plain([&](const Side& side) {
      auto module = make();
      side.offload ? side.offload->manage(*module, test_device()) : module->to(test_device());
      Tensors seen = forward(module);
      for (const Tensor& result : Tensors(seen))
        (result * randn(result.sizes())).sum().backward({}, true);
      for (const Tensor& parameter : module->parameters()) seen.push_back(parameter.grad());
      return clones_of(seen);
    });
  };
  const auto unpack = [](const auto& results) {
    return Tensors{std::get<0>(results), std::get<0>(std::get<1>(results)),
                   std::get<1>(std::get<1>(results))};
  };
  const auto lstm = nn::LSTMOptions(600, 12).num_layers(2).bidirectional(true);
  expect_alike([&] { return nn::LSTM(nn::LSTMOptions(lstm).batch_first(true).proj_size(5)); },
               [&](nn::LSTM& module) { return unpack(module(randn({3, 4, 600}) / 4)); });
  expect_alike([&] { return nn::LSTM(lstm); },
               [&](nn::LSTM& module) {
                 const auto packed = nn::utils::rnn::pack_padded_sequence(randn({4, 3, 600}) / 4,
                                                                          torch::tensor({4, 2, 1}));
                 const auto [output, state] = module->forward_with_packed_input(packed);
                 return unpack(std::tuple(output.data(), state));
               });
  const auto with_state = [](auto& module) {
    const auto [output, state] = module(randn({4, 2, 2000}) / 8, randn({2, 2, 12}));
    return Tensors{output, state};
  };
  // A GPU's fused kernel draws its own masks.
  const double dropout = test_device().is_cuda() ? 0 : 0.3;
  expect_alike([&] { return nn::GRU(nn::GRUOptions(2000, 12).num_layers(2).dropout(dropout)); },
               with_state);
  expect_alike([] { return nn::RNN(nn::RNNOptions(2000, 12).num_layers(2).bias(false)); },
               with_state);
}

struct TiedTable : Model {
  nn::Embedding table = register_module("table", nn::Embedding(700, 40));
  nn::Linear wide = register_module("wide", nn::Linear(40, 900));
  nn::Linear back = register_module("back", nn::Linear(900, 40));

  TiedTable() { to(test_device()); }
  Tensor loss() override {
    const Tensor tokens = randint(700, {6});
    return torch::cross_entropy_loss(
        torch::linear(back(wide(table(tokens)).tanh()), table->weight).to(torch::kFloat), tokens);
  }
};

TEST_F(Tiling, TrainingWithMicroBatchesAndBothKindsOfClipping) {
  expect_same_as_plain(
      [](const Side& side) {
        TiedTable model;
        const auto optimizer = side.adamw(model.parameters());
        Tensors seen;
        for (int step = 0; step < 4; ++step) {
          optimizer->zero_grad(/*set_to_none=*/step != 2);
          for (int micro = 0; micro <= step % 2; ++micro) model.loss().backward();
          seen.push_back(torch::tensor(step < 2
                                           ? side.clip(*optimizer, 0.5)
                                           : nn::utils::clip_grad_norm_(model.parameters(), 0.5)));
          optimizer->step();
        }
        for (const Tensor& tensor : state_of(model)) seen.push_back(tensor);
        return seen;
      },
      1e-4);
}

TEST_F(Tiling, TheSameTilesGiveTheSameBitsUnderAnyBudget) {
  config.tile_size = Bytes::kib(6);
  config.accumulate_in_fp32 = true;
  const Run run = [](const Side& side) {
    TiedTable model;
    model.to(torch::kBFloat16);
    const auto optimizer = side.adamw(model.parameters());
    for (int step = 0; step < 3; ++step) {
      optimizer->zero_grad();
      for (int micro = 0; micro < 2; ++micro) model.loss().backward();
      side.clip(*optimizer, 0.5);
      optimizer->step();
    }
    return state_of(model);
  };
  const Tensors tight = run_on({Offload(config)}, run);
  config.host_budget = config.device_budget = Bytes::mib(16);
  expect_identical(run_on({Offload(config)}, run), tight);
}

TEST_F(HostTiling, AStepMovesEachByteNoMoreOftenThanItHasTo) {
  config = config_in(dir, Bytes::mib(4));
  config.log_length = 1;  // a log trades writes for reads, by the drive's speed of the moment
  const Offload roomier(config);
  nn::Linear layer(4000, 1000);
  AdamW optimizer(layer->parameters(), {}, roomier);
  const auto stats_after_update = [&] {
    roomier.synchronize();
    return roomier.stats();
  };
  Stats before;
  for (int step = 0; step < 6; ++step) {
    if (step == 3) before = stats_after_update();
    optimizer.zero_grad();
    layer(randn({2, 4000}).requires_grad_()).square().mean().backward();
    optimizer.clip_grad_norm(0.1);
    optimizer.step();
  }
  // The update reads 16 and writes 12, and backward reads 4 and writes 4. Forward reads 4 at most.
  const Stats after = stats_after_update();
  EXPECT_LE((after.disk_read_bytes - before.disk_read_bytes) / 3, 25 * 4'000'000);
  EXPECT_LE((after.disk_written_bytes - before.disk_written_bytes) / 3, 17 * 4'000'000);
}

TEST_F(Tiling, TensorsThatFitOnlyOneAtATimeGoByTilesToo) {
  expect_same({{"three of a half",
                [&](const Tensor& w) {
                  const Tensor a = w.detach().clone();
                  const Tensor b = a * 2;
                  if (thrown_by([&] { w.data_ptr(); }) != "nothing was thrown")
                    offload.manage({a, b});
                  return torch::addcmul(w, a, b);
                }}},
              {110, 100});
}

TEST_F(Tiling, AnyOtherOperationIsRefusedWithItsNameAndABudgetThatWorks) {
  const Tensor weight = weight_on({offload});
  const std::string setting = test_device().is_cpu() ? "host_budget" : "device_budget";
  const std::string refusal = thrown_by([&] { (void)weight.cumsum(0); });
  EXPECT_THAT(refusal,
              AllOf(HasSubstr("aten::cumsum cannot go by tiles: tensor 0 [300, 200] needs 234."),
                    HasSubstr("host: Spillway holds")));
  EXPECT_THAT(thrown_by([&] { (void)weight.index_select(1, here(torch::tensor({0}))); }),
              HasSubstr("aten::index_select cannot go by tiles in this form"));

  (test_device().is_cpu() ? config.host_budget : config.device_budget) =
      suggested(setting, refusal);
  const Run run = [](const Side& side) { return Tensors{weight_on(side).cumsum(0)}; };
  expect_identical(run_on({Offload(config)}, run), run_on({}, run));
}

TEST_F(Tiling, MistakesAreNamedAndLoseNothing) {
  const Tensor weight = weight_on({offload});
  const Tensors before = clones_of({weight});
  EXPECT_THAT(thrown_by([&] { torch::linear(randn({2, 201}), weight); }),
              HasSubstr("[2, 201] and [200, 300] cannot be multiplied"));
  EXPECT_THAT(thrown_by([&] { torch::linear(ones({2, 200}, torch::kHalf), weight); }),
              HasSubstr("the same dtype"));
  EXPECT_THAT(thrown_by([&] { torch::embedding(weight, here(torch::tensor({300}))); }),
              HasSubstr("index 300 is out of range"));
  EXPECT_THAT(thrown_by([&] { weight.detach().uniform_(1, 0); }), HasSubstr("from"));
  EXPECT_THAT(thrown_by([&] { weight.mul_(2); }), HasSubstr("a leaf Variable that requires grad"));
  EXPECT_THAT(thrown_by([&] {
                torch::autograd::grad({weight.exp().sum()}, {weight}, {}, true,
                                      /*create_graph=*/true);
              }),
              HasSubstr("only products have a second derivative"));
  expect_identical({weight}, before);

  const Tensor stale = torch::linear(randn({2, 200}).requires_grad_(), weight).sum();
  weight.detach().add_(1);
  EXPECT_THAT(thrown_by([&] { stale.backward(); }), HasSubstr("modified by an inplace operation"));
}

}  // namespace
}  // namespace spillway::testing
