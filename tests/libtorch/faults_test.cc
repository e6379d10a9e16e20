// Things that go wrong in the middle of a step, and runs that go on for long.

#include <sys/resource.h>
#include <torch/csrc/autograd/custom_function.h>

#include <csignal>

#include "core/machine.h"
#include "core/stopwatch.h"
#include "tests/libtorch/fixture.h"
#include "tests/support/status.h"

namespace spillway::testing {
namespace {

using Mishaps = OffloadTest;
using HostMishaps = OffloadTest;

// The kernel's own workers for io_uring come and go. It also lists a thread for a moment after that
// is joined, as exiting.
uint64_t count_threads() {
  constexpr unsigned kExiting = 0x4;
  return std::ranges::count_if(
      std::filesystem::directory_iterator("/proc/self/task"), [](const auto& task) {
        std::ifstream stat(task.path() / "stat");
        std::array<std::string, 8> fields;
        unsigned flags = 0;
        for (std::string& field : fields) stat >> field;
        return stat >> flags && !fields[1].starts_with("(iou-") && (flags & kExiting) == 0;
      });
}

struct FailsInBackward : torch::autograd::Function<FailsInBackward> {
  static torch::Tensor forward(torch::autograd::AutogradContext* /*context*/,
                               const torch::Tensor& x) {
    return x.clone();
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, const Tensors& /*grads*/) {
    TORCH_CHECK(false, "planted");
  }
};

TEST_F(Mishaps, AnExceptionInForwardOrBackwardLosesOnlyItsBatch) {
  config.spill_activations = true;
  offload = Offload(config);
  expect_same_as_plain([](const Side& side) {
    Stack model;
    const auto optimizer = side.adamw(model.parameters());
    for (int step = 0; step < 3; ++step) {
      take_step(*optimizer, model);
      // The operation fails while it holds a lease.
      EXPECT_NE(thrown_by([&] { randn({3, 7}).mm(model.parameters()[0]); }), "nothing was thrown");
      const torch::Tensor half = FailsInBackward::apply(model.forward(model.batch()));
      EXPECT_THAT(thrown_by([&] { model.forward(half).sum().backward(); }),
                  ::testing::HasSubstr("planted"));
    }
    return state_of(model);
  });
}

TEST_F(Mishaps, AnEmptyParameterGroupIsAccepted) {
  expect_same_as_plain([](const Side& side) {
    Stack model;
    const std::vector<torch::optim::OptimizerParamGroup> groups = {Tensors{}, model.parameters()};
    const auto optimizer = side.adamw(groups);
    for (int step = 0; step < 2; ++step) take_step(*optimizer, model);
    side.adamw(Tensors{})->step();
    return state_of(model);
  });
}

// The kernel refuses every write to a file while the limit on their size is zero.
TEST_F(Mishaps, ARunWhoseSpillWritesFailIsRescuedByACheckpoint) {
  const auto train = [](Stack& model, Optimizer& optimizer, int& step, int end) {
    for (; step < end; ++step) {
      torch::manual_seed(step);
      take_step(optimizer, model);
    }
  };
  Stack model;
  AdamW optimizer(model.parameters(), {}, offload);
  int step = 0;
  train(model, optimizer, step, 2);

  std::signal(SIGXFSZ, SIG_IGN);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit none{0, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &none);
  const std::string error = thrown_by([&] { train(model, optimizer, step, 6); });
  setrlimit(RLIMIT_FSIZE, &usual);
  ASSERT_THAT(error, ::testing::HasSubstr("cannot spill to " + dir.path().string()));
  save_checkpoint(dir.path() / "other" / "rescued", model, optimizer);

  torch::manual_seed(0);
  Stack undisturbed, resumed;
  AdamW own(undisturbed.parameters(), {}, Offload(config));
  AdamW later(resumed.parameters(), {}, Offload(config));
  load_checkpoint(dir.path() / "other" / "rescued", resumed, later);
  int from_start = 0;
  int from_rescue = step;
  train(undisturbed, own, from_start, 6);
  train(resumed, later, from_rescue, 6);
  train(model, optimizer, step, 6);
  expect_identical(state_of(resumed), state_of(undisturbed));
  expect_identical(state_of(model), state_of(undisturbed));
}

TEST_F(Mishaps, BudgetsAndTiersChangeBetweenStepsAndNoBitDoes) {
  const auto run = [&](bool tunes) {
    torch::manual_seed(0);
    const Offload own(config);
    Stack model;
    AdamW optimizer(model.parameters(), {}, own);
    for (int step = 0; step < 4; ++step) {
      take_step(optimizer, model);
      if (!tunes) continue;
      own.set_budgets({.host = Bytes::kib(step % 2 == 0 ? 900 : 160)});
      own.set_lowest_tier(model.parameters()[0], step < 2 ? Tier::kHost : Tier::kDisk);
      EXPECT_THAT(thrown_by([&] { own.set_budgets({.host = Bytes(1)}); }),
                  ::testing::HasSubstr("too small"));
      EXPECT_EQ(own.config().host_budget->count(), own.stats().host.budget_bytes);
    }
    return state_of(model);
  };
  expect_identical(run(true), run(false));
  EXPECT_THAT(thrown_by([&] { offload.set_lowest_tier(ones({1}), Tier::kHost); }),
              ::testing::HasSubstr("does not manage"));
}

// SPILLWAY_SOAK_SECONDS makes it run for that long.
TEST_F(HostMishaps, DescriptorsThreadsMemoryAndSpillSpaceStayFlat) {
  config = config_with(Bytes::kib(240));
  config.spill_activations = true;
  config.log_length = 3;  // or its room would follow the drive's speed of the moment
  offload = Offload(config);
  Stack model;
  AdamW optimizer(model.parameters(), {}, offload);
  const std::filesystem::path folder = dir.path() / "run";
  int rounds = 0;
  const auto round = [&] {
    for (int step = 0; step < 4; ++step) take_step(optimizer, model);
    offload.set_budgets({.host = Bytes::kib(++rounds % 2 == 0 ? 240 : 160)});
    save_checkpoint(folder / std::to_string(rounds), model, optimizer);
    must(keep_last_checkpoints(folder, 2));
    load_checkpoint(*newest_checkpoint(folder), model, optimizer);
  };
  const auto count = [](const char* entries) {
    return std::ranges::distance(std::filesystem::directory_iterator(entries));
  };
  const auto measure = [&] {
    const std::array<uint64_t, 4> now = {uint64_t(count("/proc/self/fd")), count_threads(),
                                         offload.stats().disk.used_bytes, resident_bytes()};
    std::cout << "round " << rounds << ": " << now[0] << " descriptors, " << now[1] << " threads, "
              << now[2] << " spill bytes, " << now[3] << " resident bytes\n";
    return now;
  };
  while (rounds < 6) round();
  const auto before = measure();
  const auto seconds = static_cast<double>(number_from_environment("SPILLWAY_SOAK_SECONDS", 0));
  for (const Stopwatch running; rounds < 16 || running.seconds() < seconds;) round();
  const auto after = measure();
  for (size_t i = 0; i < 3; ++i) EXPECT_EQ(after[i], before[i]);
  EXPECT_LE(after[3], before[3] + (8 << 20));
  EXPECT_EQ(count(folder.c_str()), 2);
}

}  // namespace
}  // namespace spillway::testing
