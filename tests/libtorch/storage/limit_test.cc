// host_limit, which caps the whole process, and the memory report.

#include <malloc.h>

#include <random>

#include "core/sizes.h"
#include "libtorch/platform/cpu_allocator.h"
#include "tests/libtorch/fixture.h"
#include "tests/support/eventually.h"

namespace spillway::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

class HostLimit : public OffloadTest {
 protected:
  // That much above what the process has now.
  Config limited_to(Bytes more) const {
    return {.host_limit = Bytes(rss_bytes() + more.count()), .spill_dirs = {dir.path()}};
  }
};

TEST_F(HostLimit, HoldsWhileBatchesSwingAndChangesNoBit) {
  const Run run = [](const Side& side) {
    const auto model =
        side.offload->build([] { return std::make_shared<Deep>(24, 512); });  // 96 MiB to train
    const auto optimizer = side.adamw(model->parameters());
    for (const int64_t rows : {8, 3000, 8, 500}) {  // up to 140 MiB of activations
      model->rows = rows;
      take_step(*optimizer, *model);
    }
    return clones_of({model->parameters().front()});
  };
  config = limited_to(Bytes::mib(192));
  const Tensors capped = run_on({Offload(config)}, run);
  EXPECT_LE(process::peak_rss_bytes(), config.host_limit->count());
  EXPECT_GT(process::peak_rss_bytes(), config.host_limit->count() - Bytes::mib(96).count());
  expect_identical(capped, run_on({Offload(config_in(dir, Bytes::gib(1)))}, run));
}

TEST_F(HostLimit, SpillwayGivesWayAndAnAllocationBeyondTheLimitIsRefused) {
  config = limited_to(Bytes::mib(256));
  const Offload capped(config);
  const torch::Tensor weights = capped.build([] { return torch::ones({40 << 20}); });
  EXPECT_EQ(capped.stats().disk_written_bytes, 0);
  // Two blocks that are not touched until both exist.
  const Tensors blocks = {torch::empty({18 << 20}), torch::empty({18 << 20})};
  for (const torch::Tensor& block : blocks) block.fill_(1);
  EXPECT_GT(capped.stats().disk_written_bytes, Bytes::mib(64).count());

  const std::string refusal = thrown_by([] { torch::ones({32 << 20}); });
  EXPECT_THAT(refusal, AllOf(HasSubstr("set host_limit to"), HasSubstr("the rest of the process")));
  EXPECT_GT(suggested("host_limit", refusal), *config.host_limit);
  EXPECT_EQ(weights.sum().item<float>(), 40 << 20);
  EXPECT_LE(process::peak_rss_bytes(), config.host_limit->count());
}

TEST_F(HostLimit, ManySmallTensorsAreRefusedToo) {
  config = limited_to(Bytes::mib(200));
  const Offload capped(config);
  Tensors kept;
  const auto fill = [&] {
    for (int i = 0; i < 7000; ++i) kept.push_back(torch::ones({120, 120}));  // 56 KiB each
  };
  EXPECT_THAT(thrown_by(fill), HasSubstr("set host_limit to"));
  EXPECT_LE(process::peak_rss_bytes(), config.host_limit->count());
}

TEST_F(HostLimit, IdlePagesStayUntilTheStoreNeedsTheirRoom) {
  config = limited_to(Bytes::mib(512));
  const Offload capped(config);
  Deep model(2, 16);
  AdamW optimizer(model.parameters(), {}, capped);
  take_step(optimizer, model);
  const auto idle_bytes_after_use = [] {
    torch::ones({32 << 20});
    const uint64_t with_idle = rss_bytes();
    libtorch::trim_cpu_allocator();
    return minus_or_zero(with_idle, rss_bytes());
  };
  EXPECT_GT(idle_bytes_after_use(), Bytes::mib(120).count());

  take_step(optimizer, model);
  torch::ones({32 << 20});
  const torch::Tensor weights = capped.build([] { return torch::ones({128 << 20}); });
  EXPECT_GT(capped.stats().disk_written_bytes, 0);
  EXPECT_LT(idle_bytes_after_use(), Bytes::mib(32).count());
  EXPECT_LE(process::peak_rss_bytes(), config.host_limit->count());
}

TEST_F(HostLimit, OneThatTheProcessHasPassedAlreadyIsRefused) {
  EXPECT_THAT(thrown_by([] { const Offload none({.host_limit = Bytes::mib(8)}); }),
              HasSubstr("it caps the whole process"));
}

TEST_F(HostLimit, TwoThousandStepsOfRandomLengthsAreNeverRefusedAndLeakNothing) {
  config.host_budget = Bytes::kib(352);
  config.chunk_size = Bytes::kib(16);
  config.spill_activations = true;
  config.log_length = 3;  // or its room would follow the drive's speed of the moment
  Deep model(4, 48);
  const auto step_of = [&](Optimizer& optimizer, int64_t rows) {
    model.rows = rows;
    take_step(optimizer, model);
  };
  const Offload tight(config);
  AdamW optimizer(model.parameters(), {}, tight);
  ASSERT_TRUE(tight.plan([&] { step_of(optimizer, 256); }).fits);
  const uint64_t reserved = tight.stats().disk.used_bytes;

  std::mt19937 random(1);
  uint64_t early = 0;
  size_t early_heap = 0;
  for (int step = 0; step < 2000; ++step) {
    if (step == 300) early = rss_bytes(), early_heap = mallinfo2().uordblks;
    step_of(optimizer, std::uniform_int_distribution(1, 256)(random));
  }
  // What is allocated shows a leak of 40 bytes a step. What is resident moves by a huge page.
  EXPECT_LT(mallinfo2().uordblks, early_heap + Bytes::kib(64).count());
  EXPECT_LT(rss_bytes(), early + Bytes::mib(2).count());
  EXPECT_EQ(tight.stats().disk.used_bytes, reserved);
  EXPECT_GT(tight.stats().disk_read_bytes, 2000 * tight.stats().chunk_bytes);
  EXPECT_EQ(tight.stats().steps, 2000);
}

using Report = OffloadTest;

TEST_F(Report, NamesTheLargestHoldersOfEachTier) {
  config.spill_activations = true;
  const Offload on(config);
  nn::Sequential model(nn::Linear(64, 1024), nn::Tanh(), nn::Linear(1024, 2), nn::Tanh());
  on.manage(model);
  AdamW optimizer(model->parameters(), {}, on);
  model->forward(randn({2, 64})).sum().backward();
  optimizer.step();
  const torch::Tensor kept = model->forward(randn({100, 64}));

  // A chunk counts once its write has ended.
  MemoryReport report;
  ASSERT_TRUE(eventually([&] {
    report = on.memory_report();
    return report.disk.largest.size() >= 3 &&
           report.disk.largest[0].bytes == 2 * 64 * 1024 * sizeof(float);
  }));
  EXPECT_EQ(report.disk.largest[0].name, "0.weight");
  EXPECT_EQ(report.disk.largest[0].role, Role::kOptimizerState);
  EXPECT_NEAR(report.host.outside_bytes, rss_bytes(), Bytes::mib(4).count());
  EXPECT_THAT(to_string(report), AllOf(HasSubstr("activations at 0"), HasSubstr("0.weight.grad"),
                                       HasSubstr("budget of 120 KiB")));
}

TEST_F(Report, WarnsOfGraphsThatOutliveTheirStepAndOfNoOthers) {
  Stack model;
  AdamW optimizer(model.parameters(), {}, offload);
  Warnings warnings;
  torch::Tensor loss;  // the last one is always alive
  torch::Tensor running_loss = zeros({});
  const auto train = [&](int steps, bool detached) {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      loss = model.loss();
      loss.backward();
      optimizer.step();
      running_loss += detached ? loss.detach() : loss;
    }
  };
  train(20, /*detached=*/true);
  EXPECT_THAT(offload.memory_report().warnings, ::testing::IsEmpty());
  EXPECT_EQ(warnings.text, "");

  train(3, /*detached=*/false);
  const auto named =
      AllOf(HasSubstr("graphs from 3 earlier steps"), HasSubstr("running_loss += loss"));
  EXPECT_THAT(offload.memory_report().warnings, ::testing::ElementsAre(named));
  EXPECT_THAT(thrown_by([&] { (void)offload.lease(model.parameters()); }), named);
  EXPECT_THAT(warnings.text, HasSubstr("running_loss += loss"));
  running_loss = zeros({});
  EXPECT_THAT(offload.memory_report().warnings, ::testing::IsEmpty());
}

}  // namespace
}  // namespace spillway::testing
