// Ranks that each compute on a device.

#include "tests/device/workbench.h"
#include "tests/engine/fixture.h"
#include "tests/support/thread_ranks.h"

namespace spillway::testing {
namespace {

TEST(DeviceRanks, GatherWeightsOntoTheDeviceAndScatterGradientsFromIt) {
  SKIP_WITHOUT_DEVICE();
  constexpr size_t kElements = 50'021;
  const ScratchDir dir;
  Config config = config_in(dir, Bytes::mib(2));
  config.device_budget = Bytes::mib(2);
  ThreadRanks(2).run([&](int rank, const auto& collectives) {
    Workbench bench;
    Engine engine = must(Engine::create(config, collectives));
    must(engine.use_device(back_end::device_index()));
    std::vector<Parameter> parameters(3);
    for (Parameter& each : parameters)
      each = must(engine.add_parameter({"w", DType::kFloat32, kElements}));
    const std::span<std::byte> gradient = bench.allocate(kElements * sizeof(float));
    // Rank 0 alone would move the weights the other way.
    const std::vector<float> values(kElements, rank == 0 ? 1 : -3);
    bench.write(bench.stream(), gradient,
                {reinterpret_cast<const uint8_t*>(values.data()), gradient.size()});

    for (int step = 0; step < 4; ++step) {
      for (const Parameter& each : parameters) {
        const Lease lease = must(engine.lease(each.weights, Access::kRead, bench.stream()));
        const ByteVector bytes = bench.finished(bench.read(bench.stream(), lease.bytes()));
        std::vector<float> weights(kElements);
        std::memcpy(weights.data(), bytes.data(), bytes.size());
        EXPECT_THAT(weights, ::testing::Each(::testing::FloatNear(step, 1e-4)));
        must(engine.accumulate(each.gradient, gradient, bench.stream()));
      }
      must(engine.step(parameters, {.lr = 1, .weight_decay = 0}));
      for (const Parameter& each : parameters) must(engine.clear(each.gradient));
    }
    bench.finished();
  });
}

}  // namespace
}  // namespace spillway::testing
