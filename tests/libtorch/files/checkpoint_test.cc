// Runs that are saved and loaded go on as if nothing had happened, and exports have the weights.

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <sys/wait.h>
#include <torch/optim/schedulers/step_lr.h>

#include <csignal>
#include <random>
#include <thread>

#include "tests/libtorch/fixture.h"
#include "tests/support/status.h"

namespace spillway::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// All that such a run needs: dropout's generator, a schedule, an EMA and a place in the data.
struct Session {
  using Make = std::function<std::shared_ptr<Model>()>;
  Session(const Config& config, const Make& make) : offload(config), model(make()) {}

  Checkpoint checkpoint() {
    return Checkpoint()
        .add("model", *model)
        .add("optimizer", optimizer)
        .add("schedule", schedule)
        .add("ema", ema)
        .add("place", place)
        .add_random_state();
  }
  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      optimizer.zero_grad();
      const torch::Tensor loss = model->loss() * (1 + torch::randperm(5)[0].item<int>());
      loss.backward();
      optimizer.step();
      schedule.step();
      ema.lerp_(loss.detach().to(torch::kFloat), 0.5);
      place += '.';
    }
  }
  Tensors state() const {
    Tensors all = state_of(*model);
    all.push_back(ema.clone());
    return all;
  }

  Offload offload;
  std::shared_ptr<Model> model;
  AdamW optimizer{model->parameters(), torch::optim::AdamWOptions(3e-3), offload};
  torch::optim::StepLR schedule{optimizer, 3, 0.99};
  torch::Tensor ema = zeros({});
  std::string place;
};

// One weight is several times the budget.
struct Giant : Model {
  nn::Linear layer = register_module("layer", nn::Linear(300, 200));
  Giant() { to(test_device()); }
  torch::Tensor loss() override {
    return layer(layer(randn({3, 300})).mm(layer->weight)).square().mean();
  }
};

struct Dropping : Stack {
  Dropping() : Stack(2) {}
  torch::Tensor loss() override {
    return forward(torch::dropout(batch(), 0.5, true)).square().mean();
  }
};

template <typename Kind>
std::shared_ptr<Model> make_model() {
  return std::make_shared<Kind>();
}

std::shared_ptr<Model> make_partly_frozen_bf16() {
  const auto model = std::make_shared<Stack>();
  model->to(torch::kBFloat16);
  model->layers[0]->weight.requires_grad_(false);
  return model;
}

class Checkpoints : public OffloadTest {
 protected:
  void expect_resumes(const Session::Make& make, const Config& saving, const Config& loading) {
    Tensors expected;
    {
      Session first(saving, make);
      first.train(2);
      save_checkpoint(path, first.checkpoint());
      first.train(3);
      expected = first.state();
    }
    Session second(loading, make);
    load_checkpoint(path, second.checkpoint());
    EXPECT_EQ(second.place, "..");
    second.train(3);
    expect_identical(second.state(), expected);
  }

  const std::filesystem::path path = dir.path() / "run/last";
  const Config roomy = config_in(dir, Bytes::mib(16));
};
using HostCheckpoints = Checkpoints;

TEST_F(Checkpoints, StockModelsResumeBitIdenticallyUnderALargerBudget) {
  for (const auto make : {make_model<Transformer>, make_model<ConvNet>, make_model<Recurrent>}) {
    expect_resumes(make, config, roomy);
  }
}

TEST_F(Checkpoints, SoDoesATiledRun) { expect_resumes(make_model<Giant>, config, roomy); }

TEST_F(Checkpoints, SoDoMastersAndCompactStateUnderASmallerOne) {
  for (const StateFormat state : {StateFormat::kExact, StateFormat::kCompact}) {
    Config large = roomy;
    large.state = config.state = state;
    expect_resumes(make_partly_frozen_bf16, large, config);
    EXPECT_TRUE(std::filesystem::exists(path / "model.frozen.safetensors"));
  }
}

TEST_F(Checkpoints, AParameterThatIsFrozenWhenItIsLoadedKeepsItsMoments) {
  Stack model;
  AdamW optimizer(model.parameters(), {}, offload);
  take_step(optimizer, model);
  save_checkpoint(path, model, optimizer);
  take_step(optimizer, model);

  Stack later;
  later.layers[2]->weight.requires_grad_(false);
  AdamW resumed(later.parameters(), torch::optim::AdamWOptions(1).weight_decay(0), offload);
  load_checkpoint(path, later, resumed);
  later.layers[2]->weight.requires_grad_(true);
  take_step(resumed, later);
  expect_identical(state_of(later), state_of(model));
}

TEST_F(Checkpoints, AModelAloneLoadsIntoPlainLibTorchWithAnyBuffers) {
  const auto make = [](int64_t seed) {
    auto model = make_partly_frozen_bf16();
    model->register_buffer("expanded", (ones({1, 3}) * seed).expand({4, 3}));
    model->register_buffer("strided", (ones({3, 8}) * seed).slice(1, 0, 8, 2));
    model->register_buffer("counts", ones({9}, torch::kLong) * seed);
    model->register_buffer("empty", ones({0, 2}));
    return model;
  };
  const auto model = make(1), plain = make(2);
  AdamW optimizer(model->parameters(), {}, offload);
  offload.manage(model->named_buffers()["counts"]);
  take_step(optimizer, *model);
  save_checkpoint(path, *model, optimizer);
  load_checkpoint(path, Checkpoint().add("model", *plain));
  expect_identical(state_of(*plain), state_of(*model));
}

TEST_F(HostCheckpoints, AWeightThatAnOlderViewKeepsInOrdinaryMemoryIsSavedAndLoaded) {
  const Warnings quiet;
  Stack model;
  const torch::Tensor view = model.layers[0]->weight.detach().view({-1});
  AdamW optimizer(model.parameters(), {}, offload);
  take_step(optimizer, model);
  view.fill_(3);
  save_checkpoint(path, model, optimizer);
  view.fill_(4);
  load_checkpoint(path, model, optimizer);
  expect_identical({view}, {torch::full_like(view, 3)});
}

TEST_F(Checkpoints, AWeightLoadsInAnotherOrderOfMemory) {
  Stack model, transposed;
  offload.manage(model);
  save_checkpoint(path, Checkpoint().add("model", model));
  transposed.layers[1]->weight.set_data(transposed.layers[1]->weight.t().contiguous().t());
  offload.manage(transposed);
  load_checkpoint(path, Checkpoint().add("model", transposed));
  expect_identical(state_of(transposed), state_of(model));
}

TEST_F(Checkpoints, AMismatchIsNamedAndChangesNothing) {
  Stack model, shorter(7);
  AdamW optimizer(model.parameters(), {}, offload);
  save_checkpoint(path, model, optimizer);
  take_step(optimizer, model);
  const Tensors before = state_of(model);

  Adam other(model.parameters(), {}, offload);
  EXPECT_THAT(thrown_by([&] { load_checkpoint(path, model, other); }),
              HasSubstr("[16 for AdamW] in the checkpoint and [16 for Adam] here"));
  EXPECT_THAT(thrown_by([&] { load_checkpoint(path, shorter, optimizer); }),
              HasSubstr("fc7.weight is only in the checkpoint"));
  EXPECT_THAT(thrown_by([&] { load_checkpoint(path, Checkpoint().add("random", model)); }),
              HasSubstr("not a module"));
  expect_identical(state_of(model), before);
}

TEST_F(HostCheckpoints, SavingAndLoadingStayWithinTheBudget) {
  const Offload own(roomy);
  const auto model = own.build([] { return nn::Linear(2048, 4096); });
  AdamW optimizer(model->parameters(), {}, own);
  model.ptr()->forward(torch::randn({1, 2048})).sum().backward();
  optimizer.step();
  own.synchronize();
  const uint64_t growth = rss_growth([&] {
    save_checkpoint(path, *model.ptr(), optimizer);
    load_checkpoint(path, *model.ptr(), optimizer);
  });
  EXPECT_LT(growth, Bytes::mib(8).count()) << "of 96 MiB that were saved";
}

TEST_F(HostCheckpoints, TwoHundredKillsChangeNoBit) {
  // A forked child has no thread pool, and LibTorch's own sums depend on its number of threads.
  const auto put_back =
      c10::make_scope_exit([was = at::get_num_threads()] { at::set_num_threads(was); });
  at::set_num_threads(1);
  const std::filesystem::path folder = path.parent_path();
  config.log_length = 3;
  // It says when it has saved once, and goes on until it is killed.
  const auto train_on = [&](int ready) {
    Session session(config, make_model<Dropping>);
    if (const auto newest = newest_checkpoint(folder))
      load_checkpoint(*newest, session.checkpoint());
    for (bool told = false;; told = told || write(ready, "!", 1) == 1) {
      session.train(1);
      // Every other one is saved over the one before, and some behind the next step.
      const std::filesystem::path next = folder / std::to_string(session.place.size() / 2);
      if (session.place.size() % 3 == 0) {
        const PendingSave saving = save_checkpoint_async(next, session.checkpoint());
        session.train(1);
        testing::must(saving.wait());
      } else {
        save_checkpoint(next, session.checkpoint());
      }
      testing::must(keep_last_checkpoints(folder, 1));
    }
  };
  constexpr size_t kKills = 200;
  std::mt19937 random(1);
  for (size_t kill_count = 0; kill_count < kKills; ++kill_count) {
    std::array<int, 2> ready{};
    ASSERT_EQ(pipe(ready.data()), 0);
    const auto start = std::chrono::steady_clock::now();
    const pid_t child = fork();
    if (child == 0) {
      std::cerr << thrown_by([&] { train_on(ready[1]); }) << '\n';
      _exit(1);
    }
    close(ready[1]);
    char word = 0;
    ASSERT_EQ(read(ready[0], &word, 1), 1);
    std::this_thread::sleep_for((std::chrono::steady_clock::now() - start) * (random() % 500) /
                                1000);
    kill(child, SIGKILL);
    int status = 0;
    waitpid(child, &status, 0);
    close(ready[0]);
    ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  }

  Session killed(config, make_model<Dropping>);
  load_checkpoint(newest_checkpoint(folder).value(), killed.checkpoint());
  ASSERT_GE(killed.place.size(), kKills);
  torch::manual_seed(0);
  Session undisturbed(config, make_model<Dropping>);
  undisturbed.train(static_cast<int>(killed.place.size()));
  expect_identical(killed.state(), undisturbed.state());
}

TEST_F(Checkpoints, AnExportHasTheWeightsOrTheirMasters) {
  ConvNet model, same, masters;
  model.to(torch::kBFloat16);
  same.to(torch::kBFloat16);
  const Tensors start = clones_of(model.parameters());
  // The step is too small for bf16 to show in most weights.
  AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(1e-5).weight_decay(0), offload);
  for (const auto& parameter : model.parameters())
    parameter.mutable_grad() = ones(parameter.sizes(), torch::kBFloat16);
  optimizer.step();

  save_safetensors(path, model, {.shard_size = Bytes::kib(10)});
  load_safetensors(path / "model.safetensors.index.json", same);
  expect_identical(state_of(same), state_of(model));
  save_safetensors(path, model, {.dtype = torch::kFloat});
  load_safetensors(path, masters);
  Tensors expected;
  for (const auto& weight : start) expected.push_back(weight.to(torch::kFloat) - 1e-5);
  expect_close(clones_of(masters.parameters()), expected, 2e-7);
}

TEST_F(HostCheckpoints, NamesCanBeMappedAndALoadCanBePartial) {
  Stack source(2), target(2);
  save_safetensors(path, source);
  const auto shifted = [](std::string name) { return ++name[2], name; };
  EXPECT_THAT(
      thrown_by([&] { load_safetensors(path, target, {shifted}); }),
      AllOf(HasSubstr("fc1.weight is missing"), HasSubstr("also has fc0.bias; fc0.weight")));
  const LoadReport report = load_safetensors(path, target, {shifted, /*allow_missing=*/true});
  EXPECT_THAT(report.missing, ElementsAre("fc1.weight", "fc1.bias"));
  EXPECT_THAT(report.unused, ElementsAre("fc0.bias", "fc0.weight"));
  expect_identical(state_of(*target.layers[0]), state_of(*source.layers[1]));
}

}  // namespace
}  // namespace spillway::testing
