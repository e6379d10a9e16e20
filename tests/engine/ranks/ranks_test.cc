// Engines that share a model, each on a thread of its own.

#include <latch>
#include <ranges>

#include "core/machine.h"
#include "tests/engine/checkpoint/checkpoint_fixture.h"
#include "tests/support/thread_ranks.h"

namespace spillway::testing {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using Floats = std::vector<float>;
using std::chrono_literals::operator""ms;

// Sixteenths, whose sums are exact in any order.
Floats noise(size_t count, uint64_t seed) {
  std::mt19937 random(seed);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random() % 33) / 16 - 1;
  return values;
}

std::span<const std::byte> bytes_of(const Floats& values) {
  return std::as_bytes(std::span(values));
}

// Of sizes that divide by nothing. It is trained on `kBatch` samples, which the ranks divide.
struct SharedModel {
  static constexpr std::array<size_t, 6> kSizes = {1, 33, 1000, 20'011, 70'001, 4099};
  static constexpr int kBatch = 12;

  explicit SharedModel(Engine made) : engine(std::move(made)) {
    for (const size_t size : kSizes) {
      const std::string name = "w" + std::to_string(size);
      parameters.push_back(must(engine.add_parameter({name, DType::kFloat32, size})));
      must(write_all(engine, parameters.back().weights, noise(size, size + engine.rank())));
    }
  }

  // The gradient depends on the weights.
  void accumulate(size_t p, int step, int sample) {
    if (last_is_rare && p + 1 == kSizes.size() && sample != step % kBatch) return;
    Floats gradient = noise(kSizes[p], 1000 * step + 10 * sample + p);
    {
      const Lease lease = must(engine.lease(parameters[p].weights));
      for (size_t i = 0; i < gradient.size(); ++i)
        gradient[i] = (gradient[i] + lease.as<float>()[i]) * static_cast<float>(engine.ranks());
    }
    must(engine.accumulate(parameters[p].gradient, bytes_of(gradient)));
  }

  Floats train(int steps, bool own_order = false) {
    for (int step = 0; step < steps; ++step) {
      for (int sample = engine.rank(); sample < kBatch; sample += engine.ranks()) {
        for (size_t p = 0; p < kSizes.size(); ++p)
          accumulate((p + (own_order ? engine.rank() : 0)) % kSizes.size(), step, sample);
        if (step > 0) must(engine.end_backward());
      }
      norms.push_back(static_cast<float>(must(engine.clip_grad_norm(parameters, 100)).norm));
      EXPECT_TRUE(must(engine.step(parameters, {.eps = 1e-2})));
      for (const Parameter& parameter : parameters) must(engine.clear(parameter.gradient));
    }
    Floats all;
    for (size_t p = 0; p < kSizes.size(); ++p) {
      const Floats weights = must(read_all<float>(engine, parameters[p].weights, kSizes[p]));
      all.insert(all.end(), weights.begin(), weights.end());
    }
    return all;
  }

  Engine engine;
  std::vector<Parameter> parameters;
  Floats norms;
  bool last_is_rare = true;  // only one sample has a gradient for it
};

class Ranks : public CheckpointTest {
 protected:
  void on_ranks(int count, const std::function<void(Engine)>& body) const {
    on_ranks(count, roomy, body);
  }
  static void on_ranks(int count, const Config& each, const std::function<void(Engine)>& body,
                       std::chrono::milliseconds timeout = std::chrono::minutes(1)) {
    ThreadRanks(count, timeout).run([&](int /*rank*/, const auto& collectives) {
      body(must(Engine::create(each, collectives)));
    });
  }

  const Config roomy = config_of(StateFormat::kExact, Bytes::kib(640));
};

TEST_F(Ranks, MatchOneProcessOnTheCombinedBatchInAnyOrder) {
  SharedModel alone(must(Engine::create(roomy)));
  const Floats expected = alone.train(3);
  for (const auto& [count, own_order] : {std::pair(2, false), {3, true}, {4, false}, {4, true}}) {
    on_ranks(count, [&, differs = own_order](Engine engine) {
      SharedModel model(std::move(engine));
      EXPECT_THAT(model.train(3, differs), Pointwise(FloatNear(2e-7F), expected));
      EXPECT_THAT(model.norms, Pointwise(FloatNear(1e-6F * alone.norms[0]), alone.norms));
    });
  }
}

TEST_F(Ranks, BudgetsChangeNoBitWhileTheRanksSendTheSameGradients) {
  std::vector<Floats> results;
  for (const Bytes budget : {Bytes::kib(512), Bytes::mib(64)}) {
    on_ranks(3, config_of(StateFormat::kExact, budget), [&](Engine engine) {
      SharedModel model(std::move(engine));
      model.last_is_rare = false;
      const Floats weights = model.train(3);
      if (model.engine.rank() == 0) results.push_back(weights);
    });
  }
  EXPECT_EQ(results.at(0), results.at(1));
}

// What a rank stores, and moves in a steady step.
std::pair<double, double> stored_and_moved(Engine engine) {
  constexpr size_t kEach = 12'101;
  std::vector<Parameter> parameters(160);
  for (Parameter& each : parameters)
    each = must(engine.add_parameter({"w", DType::kFloat32, kEach}));
  const Floats gradient = noise(kEach, 0);
  uint64_t before = 0;
  for (int step = -2; step <= 0; ++step) {
    for (const Parameter& each : parameters) must(engine.lease(each.weights)).bytes();
    for (const Parameter& each : std::views::reverse(parameters)) {
      must(engine.lease(each.weights)).bytes();
      must(engine.accumulate(each.gradient, bytes_of(gradient)));
    }
    must(engine.step(parameters, {}));
    for (const Parameter& each : parameters) must(engine.clear(each.gradient));
    // Otherwise timing would decide how many weights forward finds in memory after their update.
    must(engine.synchronize());
    if (step == -1) before = engine.stats().disk_read_bytes + engine.stats().disk_written_bytes;
  }
  const Stats stats = engine.stats();
  return {stats.disk.used_bytes, stats.disk_read_bytes + stats.disk_written_bytes - before};
}

TEST_F(Ranks, EachStoresAndMovesItsShare) {
  const auto with_budget = [&](int count) {
    Config each = config_of(StateFormat::kExact, Bytes::kib(1080 / count));
    each.chunk_size = Bytes::kib(4);
    each.log_length = 3;        // or each would choose one by the drive's speed of the moment
    each.update_ahead = false;  // or idle cores would decide how much of the next step is counted
    return each;
  };
  const auto whole = stored_and_moved(must(Engine::create(with_budget(1))));
  for (const int count : {2, 3, 4}) {
    on_ranks(count, with_budget(count), [&](Engine engine) {
      const auto [stored, moved] = stored_and_moved(std::move(engine));
      EXPECT_NEAR(stored * count / whole.first, 1, 0.05);
      EXPECT_NEAR(moved * count / whole.second, 1, 0.05);
    });
  }
}

TEST_F(Ranks, OneInfinitySkipsTheStepEverywhere) {
  on_ranks(3, [](Engine engine) {
    const Parameter parameter = must(engine.add_parameter({"w", DType::kFloat32, 5000}));
    Floats gradient(5000, 1);
    if (engine.rank() == 2) gradient[0] = std::numeric_limits<float>::infinity();
    must(engine.accumulate(parameter.gradient, bytes_of(gradient)));
    EXPECT_FALSE(must(engine.step({&parameter, 1}, {})));
    EXPECT_THAT(must(read_all<float>(engine, parameter.weights, 5000)), Each(0));
    EXPECT_EQ(engine.stats().skipped_steps, 1);
  });
}

TEST_F(Ranks, WritesGiveRankZerosValuesAndGradientsShowTheMean) {
  on_ranks(2, [](Engine engine) {
    const auto own = static_cast<float>(engine.rank() + 1);
    const Parameter parameter = must(engine.add_parameter({"w", DType::kFloat32, 9001}));
    {
      const Lease lease = must(engine.lease(parameter.weights, Access::kWrite));
      std::ranges::fill(lease.as<float>(), own);
      EXPECT_EQ(must(engine.lease(parameter.weights)).bytes().data(), lease.bytes().data());
      EXPECT_THAT(error_of(engine.accumulate(parameter.gradient, {})), HasSubstr("takes 36004"));
    }
    must(engine.write(parameter.weights, bytes_of(Floats(9000, 7 * own)), 1));
    Floats expected(9001, 7);
    expected[0] = 1;
    EXPECT_EQ(must(read_all<float>(engine, parameter.weights, 9001)), expected);

    must(engine.accumulate(parameter.gradient, bytes_of(Floats(9001, own))));
    must(engine.accumulate(parameter.gradient, bytes_of(Floats(1, 1)), 9000));
    must(engine.unscale_grad({&parameter, 1}, 0.5));
    expected.assign(9001, 3);
    expected.back() = 5;
    EXPECT_EQ(must(read_all<float>(engine, parameter.gradient, 9001)), expected);
    std::ranges::fill(must(engine.lease(parameter.gradient, Access::kWrite)).as<float>(), 0);
    EXPECT_EQ(must(engine.clip_grad_norm({&parameter, 1}, 1)).norm, 0);

    const Lease held = must(engine.lease(parameter.weights));
    EXPECT_THAT(error_of(engine.step({&parameter, 1}, {})), HasSubstr("w is leased"));
  });
}

TEST_F(Ranks, OneMayReadAfterTheOthersHaveRemovedATensorAndEnded) {
  on_ranks(3, [](Engine engine) {
    const TensorId id = must(engine.add({"t", DType::kByte, 100'000, Role::kParameter, true}));
    must(write_all(engine, id, random_bytes(100'000, 5)));
    if (engine.rank() != 1) return engine.remove(id);
    std::this_thread::sleep_for(50ms);
    EXPECT_EQ(copy_of(must(engine.lease(id))), random_bytes(100'000, 5));
    EXPECT_GT(engine.stats().stalls.rank_seconds, 0);
    EXPECT_GT(engine.stats().received_bytes, 60'000);
  });
}

TEST_F(Ranks, ARunMayEndBetweenBackwardAndItsStep) {
  on_ranks(2, [](Engine engine) {
    const Parameter parameter = must(engine.add_parameter({"w", DType::kFloat32, 50'000}));
    if (engine.rank() == 1) return;
    must(engine.accumulate(parameter.gradient, bytes_of(noise(50'000, 0))));
    EXPECT_THAT(error_of(engine.step({&parameter, 1}, {})), HasSubstr("rank 1 has ended"));
  });
}

TEST_F(Ranks, WhatAllHaveRemovedIsFreed) {
  on_ranks(2, [](Engine engine) {
    const Parameter parameter = must(engine.add_parameter({"w", DType::kFloat32, 9001}));
    must(engine.accumulate(parameter.gradient, bytes_of(noise(9001, 0))));
    must(engine.step({&parameter, 1}, {}));
    must(engine.synchronize());
    EXPECT_GT(engine.stats().host.used_bytes, 0);
    engine.remove(parameter.weights);
    engine.remove(parameter.gradient);
    engine.remove(parameter.state);
    must(engine.all_gather(""));
    EXPECT_EQ(engine.stats().host.used_bytes, 0);
  });
}

TEST_F(Ranks, StateMovesOutAndInWhole) {
  for (const StateFormat format : {StateFormat::kExact, StateFormat::kCompact}) {
    const Config each = config_of(format, Bytes::kib(640));
    SmallRun alone(each, kElements);
    alone.train(2);
    const std::array<size_t, 2> sizes =
        format == StateFormat::kExact ? std::array{4 * kElements, 4 * kElements}
                                      : std::array{2 * kElements, divide_up(kElements, 32) * 8};
    const auto arrays_of = [&](SmallRun& run) {
      std::array<std::vector<std::byte>, 2> arrays;
      for (size_t i = 0; i < 2; ++i) {
        arrays[i].resize(sizes[i]);
        must(run.engine.read_state(run.parameters[0].state, i, arrays[i]));
      }
      return arrays;
    };
    const auto arrays = arrays_of(alone);
    const StateSummary summary = must(alone.engine.summarize(alone.parameters[0].state));
    const Floats masters = alone.masters();
    const auto weights = must(read_all(alone.engine, alone.parameters[0].weights, 2 * kElements));
    on_ranks(3, each, [&](Engine engine) {
      SmallRun run(std::move(engine), kElements);
      const Parameter& first = run.parameters[0];
      must(run.engine.write_state(first.state, summary, {{arrays[0], arrays[1]}}));
      must(write_all(run.engine, first.weights, weights));
      must(run.engine.write_masters(first.weights, std::span(masters).first(kElements)));
      EXPECT_EQ(arrays_of(run), arrays);
      EXPECT_TRUE(std::ranges::equal(std::span(masters).first(kElements),
                                     run.masters() | std::views::take(kElements)));
    });
  }
}

TEST_F(Ranks, APlanChangesNothing) {
  on_ranks(2, [](Engine engine) {
    SmallRun run(std::move(engine), kElements);
    const Floats before = run.masters();
    const std::function<absl::Status()> step = [&] { return run.train(1), absl::OkStatus(); };
    EXPECT_TRUE(must(run.engine.plan({{step, step}})).fits);
    EXPECT_EQ(run.masters(), before);
  });
}

TEST_F(Ranks, DifferencesAreNamed) {
  on_ranks(2, [](Engine engine) {
    EXPECT_THAT(error_of(engine.add_parameter({"w", DType::kFloat32, 10U + engine.rank()})),
                AllOf(HasSubstr("rank 0 waits to make w of 10"), HasSubstr("w of 11")));
  });
  on_ranks(2, [](Engine engine) {
    SmallRun run(std::move(engine), 100);
    run.accumulate();
    if (run.engine.rank() == 1) run.accumulate();
    EXPECT_THAT(error_of(run.engine.step(run.parameters, {})),
                HasSubstr("which backward passes the gradient of bf16 sums"));
    EXPECT_THAT(error_of(run.engine.step(run.parameters, {.lr = 1.0 + run.engine.rank()})),
                AllOf(HasSubstr("lr 1,"), HasSubstr("lr 2,")));
  });
  on_ranks(2, [](Engine engine) {
    SmallRun run(std::move(engine), 100);
    EXPECT_THAT(error_of(run.engine.add_state(run.frozen, 100)), HasSubstr("this rank alone"));
    EXPECT_THAT(error_of(run.engine.add_state(run.parameters[0].weights, 50)),
                HasSubstr("whole parameters"));
    const auto own = std::span(run.parameters).subspan(run.engine.rank(), 1);
    EXPECT_THAT(error_of(run.engine.step(own, {})), HasSubstr("different parameters"));
    if (run.engine.rank() == 0) return;
    EXPECT_THAT(error_of(run.engine.step(own, {})), HasSubstr("rank 0 has ended"));
  });
}

TEST_F(Ranks, OneBadConfigRefusesAll) {
  ThreadRanks(2).run([&](int rank, const auto& collectives) {
    Config own = roomy;
    if (rank == 1) own.spill_dirs = {dir.path() / "missing"};
    EXPECT_THAT(error_of(Engine::create(own, collectives)),
                AllOf(HasSubstr("on rank 1"), HasSubstr("missing")));
    own = config_of(rank == 0 ? StateFormat::kExact : StateFormat::kCompact);
    EXPECT_THAT(error_of(Engine::create(own, collectives)), HasSubstr("`state`"));
    own = config_of(StateFormat::kExact, Bytes::kib(80));
    own.host_budget = suggested("host_budget", error_of(Engine::create(own, collectives)));
    must(Engine::create(own, collectives));
  });
}

TEST_F(Ranks, DefaultsAreDividedOnAMachine) {
  const Settings one = must(Settings::resolve({}));
  const Settings of_four = must(Settings::resolve({.trace = "t.json"}, {3, 8, 4}));
  EXPECT_LT(of_four.host_limit_bytes, one.host_limit_bytes / 2);
  EXPECT_EQ(of_four.threads, std::clamp(available_cpus() / 4, 1, 16));
  EXPECT_EQ(of_four.config.trace, "t.rank-3.json");
}

TEST_F(Ranks, OneWithMoreGradientsIsNotHeldUpByOneThatWaitsElsewhere) {
  for (const bool ends_backward : {true, false}) {
    std::latch sent(2);
    const auto body = [&](Engine engine) {
      const Parameter parameter = must(engine.add_parameter({"w", DType::kFloat32, 50'000}));
      if (engine.rank() == 1)
        must(engine.accumulate(parameter.gradient, bytes_of(Floats(50'000, 2))));
      if (ends_backward) must(engine.end_backward());
      sent.arrive_and_wait();
      EXPECT_THAT(must(read_all<float>(engine, parameter.gradient, 50'000)), Each(1));
    };
    on_ranks(2, roomy, body, 4000ms);
  }
}

TEST_F(Ranks, ARankThatNeverComesIsNamed) {
  std::latch timed_out(1);
  const auto body = [&](Engine engine) {
    if (engine.rank() == 1) return timed_out.wait();
    EXPECT_THAT(error_of(engine.all_gather("")), HasSubstr("rank 1 is busy outside Spillway"));
    timed_out.count_down();
  };
  on_ranks(2, roomy, body, 200ms);
}

TEST_F(Ranks, ALostNetworkOrDriveStopsEveryRank) {
  for (const bool network : {true, false}) {
    ThreadRanks group(3);
    group.run([&](int rank, const auto& collectives) {
      const auto faults = std::make_shared<Faults>();
      SmallRun run(faulty_engine(roomy, faults, collectives), 100'000);
      std::string error;
      try {
        run.train(2);
        if (rank == 2 && network) group.cut();
        if (rank == 2) faults->read_error_rate = network ? 0 : 1;
        run.train(20);
      } catch (const std::runtime_error& thrown) {
        error = thrown.what();
      }
      EXPECT_THAT(error, HasSubstr(network ? "the network is gone" : dir.path().string()));
    });
  }
}

TEST_F(Ranks, ACheckpointGoesFromTwoRanksToThreeToOneAndBack) {
  // Every rank has the same gradient, and three times a bf16 is exact in fp32.
  SmallRun alone(roomy, kElements);
  for (const int count : {2, 2, 3, 1, 4}) {
    const Floats loaded = alone.masters();
    const int start = alone.step;
    alone.train(1);
    const Floats expected = alone.masters();
    on_ranks(count, [&](Engine engine) {
      SmallRun run(std::move(engine), kElements);
      if (start > 0) must(run.load(path));
      EXPECT_EQ(run.step, start);
      EXPECT_THAT(run.masters(), Pointwise(FloatNear(1e-7F), loaded));
      run.train(1);
      EXPECT_THAT(run.masters(), Pointwise(FloatNear(1e-7F), expected));
      must(run.save(path));
    });
    const CheckpointReader reader = must(CheckpointReader::open(path));
    EXPECT_EQ(reader.ranks(), count);
    must(reader.verify());
  }
}

TEST_F(Ranks, TensorsOfWhichSomeRanksHaveNothingLoad) {
  const std::array<size_t, 6> sizes = {70, 1, 40, 5000, 0, 33};
  for (const int count : {4, 4, 3}) {
    const bool loads = std::filesystem::exists(path);
    on_ranks(count, [&](Engine engine) {
      CheckpointPart part{"model", &engine};
      for (const size_t size : sizes) {
        const TensorId id = must(engine.add({"t", DType::kByte, size, Role::kParameter, true}));
        // The names sort against the order of the data.
        part.tensors.push_back({std::to_string(9 - part.tensors.size()), id});
        if (!loads) must(write_all(engine, id, random_bytes(size, size)));
      }
      must((loads ? load_checkpoint : save_checkpoint)(path, {&part, 1}));
      for (size_t i = 0; i < sizes.size(); ++i) {
        EXPECT_EQ(must(read_all(engine, part.tensors[i].tensor, sizes[i])),
                  random_bytes(sizes[i], sizes[i]));
      }
    });
  }
}

TEST_F(Ranks, AResumedRunIsBitIdenticalAndConvertsItsFormat) {
  const Config compact = config_of(StateFormat::kCompact, Bytes::kib(640));
  std::array<Floats, 2> masters;
  on_ranks(3, compact, [&](Engine engine) {
    SmallRun run(std::move(engine), kElements);
    for (Floats& after : masters) {
      run.train(2);
      if (run.step == 2) must(run.save(path));
      if (run.engine.rank() == 0) after = run.masters();
    }
  });
  on_ranks(3, config_of(StateFormat::kCompact, Bytes::mib(8)), [&](Engine engine) {
    SmallRun run(std::move(engine), kElements);
    must(run.load(path));
    run.train(2);
    EXPECT_EQ(run.masters(), masters[1]);
  });
  SmallRun exact(roomy, kElements);
  must(exact.load(path));
  EXPECT_EQ(exact.masters(), masters[0]);
  exact.train(1);
  const Floats expected = exact.masters();
  on_ranks(2, [&](Engine engine) {
    SmallRun run(std::move(engine), kElements);
    must(run.load(path));
    run.train(1);
    EXPECT_EQ(run.masters(), expected);
  });
}

TEST_F(Ranks, OneRanksFaultLeavesTheCheckpointAndTheModelAsTheyWere) {
  on_ranks(2, [&](Engine engine) {
    SmallRun run(std::move(engine), kElements);
    const int rank = run.engine.rank();
    run.train(1);
    must(run.save(path));
    run.train(1);
    std::vector<CheckpointPart> parts = run.parts();
    parts[0].tensors.push_back({.name = "x", .shape = {{1}}, .copy = [&](auto...) {
                                  return rank == 1 ? absl::InternalError("no x") : absl::OkStatus();
                                }});
    EXPECT_THAT(error_of(save_checkpoint(path, parts)), HasSubstr("on rank 1: no x"));
    must(run.load(path));
    EXPECT_EQ(run.step, 1);
    EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 1);

    run.train(1);
    const Floats before = run.masters();
    if (rank == 0) {
      std::fstream file(path / "rank-1.optimizer.states.safetensors");
      file.seekp(-4, std::ios::end) << "flip";
    }
    must(run.engine.all_gather(""));
    EXPECT_THAT(error_of(run.load(path)),
                AllOf(HasSubstr("rank-1.optimizer.states"), HasSubstr("fails its checksum")));
    EXPECT_EQ(run.masters(), before);
  });
}

}  // namespace
}  // namespace spillway::testing
