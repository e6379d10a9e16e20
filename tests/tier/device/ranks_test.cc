// Ranks that each compute on a device. They share the one simulated card.

#include "optim/gradient.h"
#include "tests/engine/fixture.h"
#include "tests/support/thread_ranks.h"
#include "tests/tier/device/simulated_device.h"
#include "tests/tier/device/workbench.h"

namespace spillway::testing {
namespace {

using namespace std::chrono_literals;

// Carries device memory between the ranks without using the link, as NCCL does.
class BetweenGpus final : public Collectives, DeviceCollectives {
 public:
  explicit BetweenGpus(std::shared_ptr<Collectives> host) : host_(std::move(host)) {}
  ~BetweenGpus() override {
    gpu_->destroy_stream(stream_);
    if (memory_ != nullptr) gpu_->free(memory_);
  }

  int rank() const override { return host_->rank(); }
  int ranks() const override { return host_->ranks(); }
  std::chrono::milliseconds timeout() const override { return host_->timeout(); }
  absl::Status all_gather(std::span<const std::byte> own, std::span<std::byte> all) override {
    return host_->all_gather(own, all);
  }
  DeviceCollectives* on_device() override { return this; }

  int device() const override { return 0; }
  DeviceStream stream() const override { return {stream_}; }
  absl::StatusOr<std::byte*> allocate(uint64_t bytes) override {
    return memory_ = gpu_->allocate(bytes);
  }
  // It overrides both, and host memory would be a violation.
  absl::Status all_to_all(std::span<const std::byte> sent, std::span<const uint64_t> sent_bytes,
                          std::span<std::byte> received,
                          std::span<const uint64_t> received_bytes) override {
    gpu_->finish(stream_);
    return host_->all_to_all({gpu_->view(sent.data(), sent.size()), sent.size()}, sent_bytes,
                             {gpu_->view(received.data(), received.size()), received.size()},
                             received_bytes);
  }
  absl::Status mean(DType dtype, std::span<const std::byte* const> addends,
                    std::span<std::byte> result) override {
    gpu_->launch(stream_, 1ms,
                 [=, this, all = std::vector(addends.begin(), addends.end())](auto /*start*/) {
                   std::vector<float> sum(result.size() / size_of(dtype));
                   for (const std::byte* addend : all) {
                     optim::accumulate({DType::kFloat32, sum.data()},
                                       {dtype, gpu_->view(addend, result.size())}, sum.size());
                   }
                   for (float& each : sum) each *= 1 / static_cast<float>(ranks());
                   optim::convert({dtype, gpu_->view(result.data(), result.size())},
                                  {DType::kFloat32, sum.data()}, sum.size());
                 });
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<Collectives> host_;
  const std::shared_ptr<SimulatedGpu> gpu_ = simulated_gpu();
  SimulatedGpu::Stream* const stream_ = gpu_->create_stream();
  std::byte* memory_ = nullptr;
};

constexpr int kRanks = 3;
constexpr size_t kElements = 50'021;
constexpr size_t kBytes = kElements * sizeof(float);

ByteVector bytes_of(const std::vector<float>& values) {
  const auto* const first = reinterpret_cast<const uint8_t*>(values.data());
  return {first, first + values.size() * sizeof(float)};
}

// No two elements are alike, nor two layers.
ByteVector weights_at(size_t layer, int step) {
  std::vector<float> values(kElements);
  for (size_t i = 0; i < kElements; ++i) {
    values[i] =
        static_cast<float>(layer * kElements + i) + static_cast<float>(i % 2 == 0 ? step : -step);
  }
  return bytes_of(values);
}

// Each step moves the even weights up by one and the odd ones down. Rank 0 alone would do the
// opposite.
ByteVector gradient_on(int rank) {
  std::vector<float> values(kElements);
  for (size_t i = 0; i < kElements; ++i)
    values[i] = (rank == 0 ? 2.0F : -4.0F) * (i % 2 == 0 ? 1.0F : -1.0F);
  return bytes_of(values);
}

class DeviceRanks : public ::testing::TestWithParam<bool> {
 protected:
  struct Rank {
    int rank;
    Workbench& bench;
    Engine& engine;
    std::span<const Parameter> layers;
  };

  bool between_gpus() const { return GetParam(); }

  void on_each_rank(const std::function<void(const Rank&)>& body) const {
    const ScratchDir dir;
    Config config = config_in(dir, Bytes::mib(8));
    config.device_budget = Bytes(5 * kBytes / 2);
    ThreadRanks(kRanks).run([&](int rank, const std::shared_ptr<Collectives>& host) {
      Workbench bench;
      Engine engine =
          must(Engine::create(config, between_gpus() ? std::make_shared<BetweenGpus>(host) : host));
      must(engine.use_device(0));
      std::vector<Parameter> layers;
      for (size_t i = 0; i < 4; ++i) {
        layers.push_back(must(engine.add_parameter({"w", DType::kFloat32, kElements})));
        must(write_all(engine, layers[i].weights, weights_at(i, 0)));
      }
      body({rank, bench, engine, layers});
      bench.finished();
    });
  }

  // The kernels are late, and the gradients are handed in as two parts. It copies only within the
  // card, and returns where each layer's weights were put.
  static std::vector<std::span<std::byte>> take_step(const Rank& own,
                                                     std::span<const std::byte> gradient) {
    const DeviceStream stream = own.bench.stream();
    const auto copy_late = [&](std::span<const std::byte> from) {
      const std::span<std::byte> to = own.bench.allocate(kBytes);
      back_end::dawdle(stream, 20ms);
      must(own.bench.device().copy(stream, tier::Direction::kWithin, to.data(), from.data(),
                                   kBytes));
      return to;
    };
    std::vector<std::span<std::byte>> seen;
    for (const Parameter& layer : own.layers) {
      seen.push_back(
          copy_late(must(own.engine.lease(layer.weights, Access::kRead, stream)).bytes()));
    }
    for (const Parameter& layer : own.layers) {
      constexpr size_t kFirst = 12'345;
      const std::span<const std::byte> made = copy_late(gradient);
      must(own.engine.accumulate(layer.gradient, made.first(kFirst * 4), 0, stream));
      must(own.engine.accumulate(layer.gradient, made.subspan(kFirst * 4), kFirst, stream));
    }
    must(own.engine.step(own.layers, {.lr = 1, .eps = 0, .weight_decay = 0}));
    for (const Parameter& layer : own.layers) must(own.engine.clear(layer.gradient));
    return seen;
  }

  static std::span<std::byte> upload_gradient(const Rank& own) {
    const std::span<std::byte> gradient = own.bench.allocate(kBytes);
    own.bench.write(own.bench.stream(), gradient, gradient_on(own.rank));
    own.bench.finished();
    return gradient;
  }
};

TEST_P(DeviceRanks, GatherWeightsOntoTheDeviceAndScatterGradientsFromIt) {
  on_each_rank([](const Rank& own) {
    const std::span<std::byte> gradient = upload_gradient(own);
    for (int step = 0; step < 3; ++step) {
      const auto seen = take_step(own, gradient);
      for (size_t i = 0; i < seen.size(); ++i) {
        const ByteVector found = own.bench.finished(own.bench.read(own.bench.stream(), seen[i]));
        const ByteVector expected = weights_at(i, step);
        EXPECT_THAT(std::span(reinterpret_cast<const float*>(found.data()), kElements),
                    ::testing::Pointwise(
                        ::testing::FloatNear(0.1),
                        std::span(reinterpret_cast<const float*>(expected.data()), kElements)));
      }
    }
  });
}

TEST_P(DeviceRanks, WhatIsLeasedOnTheDeviceCanBeReadOnTheHostAndWrittenThere) {
  on_each_rank([](const Rank& own) {
    const DeviceStream stream = own.bench.stream();
    const TensorId weights = own.layers[1].weights;
    {
      const Lease held = must(own.engine.lease(weights, Access::kRead, stream));
      EXPECT_TRUE(must(read_all(own.engine, weights, kBytes)) == weights_at(1, 0));
      const Lease writing = must(own.engine.lease(weights, Access::kWrite, stream));
      EXPECT_EQ(writing.bytes().data(), held.bytes().data());
      own.bench.write(stream, writing.bytes(), weights_at(7 + own.rank, 0));
    }
    EXPECT_TRUE(must(read_all(own.engine, weights, kBytes)) == weights_at(7, 0));
  });
}

TEST_P(DeviceRanks, BetweenGpusOnlyItsOwnShareCrossesARanksLink) {
  std::array<SimulatedGpu::Counts, 2> counts;
  on_each_rank([&](const Rank& own) {
    const std::span<std::byte> gradient = upload_gradient(own);
    for (SimulatedGpu::Counts& now : counts) {
      must(own.engine.all_gather(""));
      if (own.rank == 0) now = simulated_gpu()->counts();
      must(own.engine.all_gather(""));
      if (&now == counts.data()) take_step(own, gradient);
    }
  });
  const auto model_bytes = static_cast<double>(4 * kBytes);
  const double copies = between_gpus() ? 1 : kRanks;
  EXPECT_NEAR(static_cast<double>(counts[1].down.bytes - counts[0].down.bytes) / model_bytes,
              copies, 0.01);
  EXPECT_NEAR(static_cast<double>(counts[1].up.bytes - counts[0].up.bytes) / model_bytes, copies,
              0.01);
}

INSTANTIATE_TEST_SUITE_P(Collectives, DeviceRanks, ::testing::Bool(), [](const auto& each) {
  return each.param ? "BetweenGpus" : "BetweenHosts";
});

}  // namespace
}  // namespace spillway::testing
