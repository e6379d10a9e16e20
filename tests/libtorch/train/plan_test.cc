// Offload::plan: what it leaves as it was, and how true its figures are.

#include "tests/libtorch/fixture.h"

namespace spillway::testing {
namespace {

using ::testing::HasSubstr;

using Planning = OffloadTest;

TEST_F(Planning, LeavesWeightsStatisticsGradientsStateAndRandomnessAsTheyWere) {
  config.spill_activations = true;
  const auto train = [&](bool planned, torch::Dtype dtype) {
    const Offload own(config);
    return run_on({own}, [&](const Side& /*side*/) {
      nn::Sequential model(nn::Linear(32, 900), nn::BatchNorm1d(900), nn::Dropout(),
                           nn::Linear(900, 4));
      for (auto& parameter : model->parameters()) parameter.set_data(parameter.to(dtype));
      for (auto& buffer : model->buffers())
        buffer.set_data(buffer.is_floating_point() ? buffer.to(dtype) : buffer);
      AdamW optimizer(model->parameters(), {}, own);
      const torch::Tensor average = model->parameters()[0].detach().clone();
      own.manage(average);
      const auto backward = [&](int64_t rows) {
        model->forward(randn({rows, 32}).to(dtype)).square().mean().backward();
      };
      const auto step = [&](int64_t rows) {
        backward(rows);
        optimizer.clip_grad_norm(0.1);
        optimizer.step();
        optimizer.zero_grad();
        average.lerp_(model->parameters()[0].detach(), 0.5);
      };
      step(4);
      backward(4);  // this micro-batch waits for the next step
      EXPECT_TRUE(!planned || own.plan({[&] { step(16); }, [&] { step(3); }}).fits);
      step(4);
      step(4);
      EXPECT_EQ(own.stats().steps, 3);
      Tensors seen = state_of(*model);
      seen.push_back(average);
      return clones_of(seen);
    });
  };
  for (const auto dtype : {torch::kFloat, torch::kBFloat16})
    expect_identical(train(true, dtype), train(false, dtype));
}

TEST_F(Planning, ItsMemoryAndTrafficAreThoseOfTheRun) {
  config = config_in(dir, Bytes::mib(16));
  config.spill_activations = true;
  // An update this short may end before zero_grad is called, so chance would decide if they spill.
  config.thresholds.lowest_tier.gradient = Tier::kHost;
  config.log_length = 1;  // so that each of the few steps below is a steady one
  const Offload on(config);
  const auto model = on.build([] { return std::make_shared<Deep>(24, 256); });
  model->rows = 1000;
  AdamW optimizer(model->parameters(), {}, on);
  const Plan plan = on.plan([&] { take_step(optimizer, *model); });
  ASSERT_TRUE(plan.fits) << plan.problem;

  take_step(optimizer, *model);
  rss_bytes();
  std::array<uint64_t, 5> reads{};
  std::array<uint64_t, 5> writes{};
  for (size_t step = 0; step < reads.size(); ++step) {
    const Stats before = on.stats();
    take_step(optimizer, *model);
    reads[step] = on.stats().disk_read_bytes - before.disk_read_bytes;
    writes[step] = on.stats().disk_written_bytes - before.disk_written_bytes;
  }
  const auto median = [](auto bytes) {
    std::ranges::sort(bytes);
    return bytes[bytes.size() / 2];
  };
  const auto expect_within = [](double share, uint64_t planned, uint64_t measured) {
    EXPECT_NEAR(planned, measured, share * static_cast<double>(measured));
  };
  expect_within(0.05, plan.disk_read_bytes, median(reads));
  expect_within(0.05, plan.disk_written_bytes, median(writes));
  expect_within(0.1, plan.host.total_bytes, process::peak_rss_bytes());
  expect_within(0.1, plan.host.outside_bytes,
                process::peak_rss_bytes() - config.host_budget->count());
  expect_within(0.1, plan.disk.bytes_by_role.optimizer_state, 24 * 256 * 257 * 8);
  EXPECT_GT(plan.host.bytes_by_role.activation, 0);
  EXPECT_DOUBLE_EQ(plan.terabytes_written_per_day,
                   plan.disk_written_bytes / plan.step_seconds * 86400e-12);
  EXPECT_THAT(to_string(plan), HasSubstr("TB written a day"));
}

TEST_F(Planning, ItsSmallestBudgetsWorkAndSmallerOnesDoNot) {
  config.chunk_size = Bytes::kib(4);
  config.tile_size = Bytes::kib(16);
  config.spill_activations = true;
  const auto plan_under = [](const Config& tried) {
    nn::Sequential model(nn::Conv1d(64, 64, 5), nn::Tanh(), nn::Flatten(), nn::Linear(256, 200));
    const Offload own(tried);
    AdamW optimizer(model->parameters(), {}, own);
    return own.plan([&] {
      optimizer.zero_grad();
      model->forward(randn({60, 64, 8})).sum().backward();
      optimizer.step();
    });
  };
  config.host_budget = Bytes::kib(400);
  const Plan plan = plan_under(config);
  ASSERT_TRUE(plan.fits) << plan.problem;

  config.host_budget = plan.host.min_budget;
  config.disk_budget = plan.disk.min_budget;
  EXPECT_EQ(plan_under(config).problem, "");
  Config smaller = config;
  smaller.disk_budget = Bytes(config.disk_budget->count() * 95 / 100);
  EXPECT_THAT(plan_under(smaller).problem, HasSubstr("set disk_budget to"));
  smaller = config;
  smaller.host_budget = Bytes(config.host_budget->count() - 4096);
  const Plan refused = plan_under(smaller);
  EXPECT_FALSE(refused.fits);
  EXPECT_THAT(refused.problem, HasSubstr("aten::convolution cannot go by tiles"));
  EXPECT_EQ(refused.host.min_budget, plan.host.min_budget);
}

TEST_F(Planning, SaysWhenALimitIsTooSmallAndStaysUnderIt) {
  const auto plan_under = [&](Bytes limit) {
    const Offload capped({.host_limit = limit, .spill_dirs = {dir.path()}});
    Deep model(4, 256);
    AdamW optimizer(model.parameters(), {}, capped);
    const auto step_of = [&](int64_t rows) {
      return [&, rows] {
        model.rows = rows;
        take_step(optimizer, model);
      };
    };
    const Plan plan = capped.plan({step_of(16), step_of(50'000)});
    EXPECT_LE(process::peak_rss_bytes(), limit.count());
    step_of(16)();
    return plan;
  };
  const uint64_t start = rss_bytes();
  const Plan small = plan_under(Bytes(start + Bytes::mib(200).count()));
  EXPECT_FALSE(small.fits);
  EXPECT_THAT(to_string(small), HasSubstr("set host_limit to"));
  EXPECT_EQ(plan_under(Bytes(start + Bytes::mib(700).count())).problem, "");
}

TEST_F(Planning, PutsBackWhatCameFromAGradientButNotABorrowedBatch) {
  nn::Linear layer(200, 300);
  AdamW optimizer(layer->parameters(), {}, offload);
  layer(ones({1, 200})).sum().backward();
  const torch::Tensor momentum = layer->weight.grad().clone();
  std::vector<float> batch(200);
  offload.plan([&] {
    std::ranges::fill(batch, 4.0F);
    layer(torch::from_blob(batch.data(), {1, 200}).div_(2)).sum().backward();
    momentum.add_(layer->weight.grad());
    std::ranges::fill(batch, 7.0F);  // it is no longer a tensor's
  });
  EXPECT_EQ(momentum.max().item<float>(), 1);
  EXPECT_EQ(batch[0], 7);
}

TEST_F(Planning, OtherErrorsAreThrownAfterAllIsPutBack) {
  const torch::Tensor count = zeros({1});
  EXPECT_THROW(offload.plan([&] {
    count.add_(1);
    throw std::runtime_error("no");
  }),
               std::runtime_error);
  EXPECT_EQ(count.item<float>(), 0);
  EXPECT_THAT(thrown_by([&] { offload.plan([&] { offload.plan([] {}); }); }),
              HasSubstr("cannot make another"));
  EXPECT_THAT(thrown_by([&] { offload.plan(std::vector<std::function<void()>>()); }),
              HasSubstr("at least one step"));
}

}  // namespace
}  // namespace spillway::testing
