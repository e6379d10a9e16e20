// The ways in which LibTorch can reach a tensor's bytes, and what each does to a managed one.

#include <torch/library.h>
#include <torch/nn/utils/convert_parameters.h>
#include <torch/serialize.h>

#include <future>

#include "tests/libtorch/fixture.h"

namespace spillway::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

class Interception : public OffloadTest {
 protected:
  torch::Tensor managed(const torch::Tensor& values) const {
    const auto tensor = values.clone();
    offload.manage(tensor);
    return tensor;
  }
  // Pushes whatever is in memory out to disk.
  void flush() const {
    const Stack other(16);
    offload.manage(other);
    for (const auto& parameter : other.parameters()) parameter.sum();
  }
  static bool is_offloaded(const torch::Tensor& tensor) {
    return thrown_by([&] { tensor.data_ptr(); }).find("offloaded") != std::string::npos;
  }
};

// Those that touch bytes from the host, or use what only the CPU has.
using HostInterception = Interception;

TEST_F(HostInterception, RawAccessThrowsExceptUnderALease) {
  const auto tensor = managed(torch::arange(3000.0));
  EXPECT_THAT(thrown_by([&] { tensor.const_data_ptr<float>(); }), HasSubstr("offload.lease"));
  EXPECT_THAT(thrown_by([&] { (void)tensor.view({-1}).data_ptr(); }), HasSubstr("offload.lease"));
  std::stringstream file;
  EXPECT_THAT(thrown_by([&] { torch::save(tensor, file); }), HasSubstr("offload.lease"));
  {
    const auto lease = offload.lease(tensor);
    auto* const data = tensor.data_ptr<float>();
    EXPECT_EQ(data[2999], 2999);
    flush();
    tensor.add_(1);
    data[5] = -data[5];
  }
  flush();
  EXPECT_TRUE(is_offloaded(tensor));
  EXPECT_EQ(tensor[5].item<float>(), -6);
}

TEST_F(Interception, ResultsAreOrdinaryTensors) {
  const auto tensor = managed(ones({100}));
  for (const auto& result : {tensor.clone(), tensor * 1, tensor.to(torch::kDouble)}) {
    EXPECT_FALSE(is_offloaded(result));
  }
  EXPECT_THAT(c10::str(tensor.narrow(0, 0, 2)), HasSubstr("1"));
}

TEST_F(Interception, OperationsThatReachBytesInUnusualWaysGiveTheSameBits) {
  using Op = std::function<torch::Tensor(const torch::Tensor&)>;
  const std::vector<Op> ops = {
      [](const auto& x) { return torch::silu(x); },
      [](const auto& x) { return torch::mish(x); },
      [](const auto& x) { return torch::rms_norm(x, {40}, x[0]); },
      [](const auto& x) { return x.unsafe_split(10)[1] + 1; },
      [](const auto& x) { return torch::_unsafe_view(x, {1600}) + 1; },
      [](const auto& x) { return zeros({0}).set_(x) + 1; },
      [](const auto& x) { return x.view(torch::kInt) + 1; },
      [](const auto& x) { return x.t().reshape({-1}); },
      [](const auto& x) { return x.index({x > 0}); },
      [](const auto& x) { return torch::einsum("ij,kj->ik", {x, x}); },
      [](const auto& x) { return x.new_zeros({2}) + torch::ones_like(x).sum(); },
      [](torch::Tensor x) { return torch::add_out(x, ones({40, 40}), x); },
      [](const auto& x) { return x.transpose_(0, 1).index_put_({here(torch::tensor({1, 3}))}, 7); },
      [](const auto& x) { return torch::_foreach_norm({x, x[1]})[1]; }};
  for (size_t i = 0; i < ops.size(); ++i) {
    SCOPED_TRACE(i);
    const auto plain = randn({40, 40});
    const auto offloaded = managed(plain);
    flush();
    const auto result = ops[i](offloaded);
    flush();
    expect_identical({result, offloaded}, {ops[i](plain), plain});
  }
}

TEST_F(HostInterception, CompositesThatReadIntegerArgumentsThemselves) {
  const auto x = randn({12, 2, 5}).log_softmax(2);
  const auto cuts = torch::tensor({2, 7});
  expect_identical(x.tensor_split(managed(cuts)), x.tensor_split(cuts));
  const auto targets = torch::randint(1, 5, {2, 3});
  const auto inputs = torch::tensor({12, 10});
  const auto lengths = torch::tensor({3, 2});
  expect_identical({torch::ctc_loss(x, targets, managed(inputs), managed(lengths))},
                   {torch::ctc_loss(x, targets, inputs, lengths)});
}

TEST_F(Interception, BatchNormsRunningStatisticsSurviveEviction) {
  nn::BatchNorm1d plain(2000);
  nn::BatchNorm1d offloaded(2000);
  plain->to(test_device());
  offloaded->to(test_device());
  offload.manage(offloaded);
  for (int i = 0; i < 2; ++i) {
    flush();
    const auto x = randn({4, 2000}) + 3;
    plain(x);
    offloaded(x);
  }
  flush();
  expect_identical(state_of(*offloaded), state_of(*plain));
}

TEST_F(Interception, ListOperationsTakeMoreThanTheBudget) {
  expect_same_as_plain(
      [](const Side& side) {
        Stack model;
        const auto optimizer = side.adamw(model.parameters());
        model.loss().backward();
        Tensors gradients;
        for (const auto& parameter : model.parameters()) gradients.push_back(parameter.grad());
        auto found = zeros({1});
        torch::_amp_foreach_non_finite_check_and_unscale_(gradients, found, ones({1}) / 2);
        // The host takes the 2-norm of a GPU's gradient, and rounds it in its own way.
        Tensors seen = torch::_foreach_norm(gradients, test_device().is_cpu() ? 2 : 1);
        seen.push_back(nn::utils::parameters_to_vector(model.parameters()).detach());
        return seen;
      },
      0);
}

TEST_F(HostInterception, AUsersOwnOperationGetsItsPointers) {
  torch::Library library(torch::Library::DEF, "spillway_test", std::nullopt, __FILE__, __LINE__);
  library.def("poke", [](const torch::Tensor& tensor) { tensor.data_ptr<float>()[0] = 9; });
  const auto tensor = managed(zeros({3000}));
  flush();
  c10::Dispatcher::singleton()
      .findSchemaOrThrow("spillway_test::poke", "")
      .typed<void(const torch::Tensor&)>()
      .call(tensor);
  flush();
  EXPECT_EQ(tensor[0].item<float>(), 9);
}

TEST_F(Interception, BackwardThroughAGraphFromBeforeTheStepFails) {
  Stack model;
  AdamW optimizer(model.parameters(), {}, offload);
  const auto loss = model.loss();
  loss.backward({}, /*retain_graph=*/true);
  optimizer.step();
  EXPECT_THAT(thrown_by([&] { loss.backward(); }), HasSubstr("modified by an inplace operation"));
}

TEST_F(Interception, ReloadedAndReplacedParametersAreAdoptedAgain) {
  expect_same_as_plain([](const Side& side) {
    const auto model = std::make_shared<Stack>();
    std::stringstream file;
    torch::save(model, file);
    const auto optimizer = side.adamw(model->parameters());
    for (int step = 0; step < 6; ++step) {
      auto reloaded = model;
      if (step == 2) torch::load(reloaded, file);
      if (step == 4) model->layers[1]->weight.set_data(here(torch::eye(64)));
      take_step(*optimizer, *model);
    }
    EXPECT_EQ(is_offloaded(model->layers[1]->weight), side.offload.has_value());
    return state_of(*model);
  });
}

TEST_F(Interception, AConvertedModelGoesOnTrainingAndAReshapedOneIsRefused) {
  Stack model;
  AdamW optimizer(model.parameters(), {}, offload);
  take_step(optimizer, model);
  model.to(torch::kBFloat16);
  const auto& weight = model.layers[0]->weight;
  const auto before = weight.detach().clone();
  for (int step = 0; step < 2; ++step) take_step(optimizer, model);
  EXPECT_TRUE(is_offloaded(weight) && is_offloaded(weight.grad()));
  EXPECT_FALSE(weight.equal(before));

  weight.set_data(before.view({32, -1}));
  EXPECT_THAT(thrown_by([&] { optimizer.step(); }), HasSubstr("make a new optimizer"));
}

TEST_F(Interception, AnAliasFromBeforeKeepsWorkingAndIsWarnedOf) {
  Warnings warnings;
  expect_same_as_plain([](const Side& side) {
    Stack model;
    auto row = model.layers[0]->weight.detach()[3];
    const auto optimizer = side.adamw(model.parameters());
    for (int step = 0; step < 3; ++step) {
      take_step(*optimizer, model);
      row.mul_(2);
    }
    Tensors seen = {std::exchange(row, {}).clone()};
    take_step(*optimizer, model);
    EXPECT_EQ(is_offloaded(model.layers[0]->weight), side.offload.has_value());
    for (auto& tensor : state_of(model)) seen.push_back(tensor);
    return seen;
  });
  EXPECT_THAT(warnings.text,
              AllOf(HasSubstr("parameter 0 [64, 64]"), HasSubstr("outside the budget")));
}

TEST_F(Interception, SeveralThreadsEvaluateOneModel) {
  Stack model;
  const auto x = model.batch();
  const auto expected = model.forward(x).detach();
  offload.manage(model);
  std::vector<std::future<torch::Tensor>> threads(4);
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      const torch::NoGradGuard no_grad;
      for (int i = 0; i < 20; ++i) model.forward(x);
      return model.forward(x);
    });
  }
  for (auto& thread : threads) expect_identical({thread.get()}, {expected});
}

TEST_F(Interception, TensorsKeepTheirOffloadAliveAndFreeTheirBytes) {
  const auto orphan = (2 * ones({10'000})).requires_grad_();
  {
    const AdamW ended({orphan}, {}, Offload(config));
  }
  expect_identical({orphan + managed(ones({10'000}))}, {torch::full({10'000}, 3.0)});
  {
    Stack model;
    AdamW optimizer(model.parameters(), {}, offload);
    take_step(optimizer, model);
    offload.synchronize();
  }
  // Weights that are on their way to the device for the next step go when they have arrived.
  for (const Role role : kRoles) {
    EXPECT_TRUE(eventually([&] {
      const Stats stats = offload.stats();
      return stats.host.bytes_by_role[role] + stats.device.bytes_by_role[role] == 0;
    })) << to_string(role);
  }
}

TEST_F(Interception, WithoutAnOffloadTheProcessDefaultIsUsed) {
  Stack model;
  AdamW optimizer(model.parameters());
  take_step(optimizer, model);
  EXPECT_GE(Offload::process_default().stats().steps, 1);
  EXPECT_TRUE(is_offloaded(model.layers[0]->weight));
}

}  // namespace
}  // namespace spillway::testing
