// The link to the GPU: bare copies, and the same bytes through the engine.
#include <benchmark/benchmark.h>
#include <spillway/engine.h>

#include <iostream>

#include "bench/must.h"
#include "tier/arena.h"

namespace spillway::bench {
namespace {

constexpr uint64_t kTensorBytes = Bytes::mib(16).count();
constexpr size_t kTensors = 16;
constexpr auto kBytes = static_cast<int64_t>(kTensors * kTensorBytes);

// The caller's own streams and memory.
struct Caller {
  Caller() { must(host->pin_for(*device, host->memory().size())); }
  ~Caller() {
    host.reset();
    device->free(memory);
  }
  void finish(DeviceStream stream) const {
    must(device->synchronize(*must(device->record(stream)), tier::Reason::kDownloadBeforeRead));
  }

  const std::unique_ptr<tier::Device> device = must(tier::open_device(0));
  std::unique_ptr<tier::Arena> host = must(tier::Arena::create(kBytes));
  std::byte* const memory = must(device->allocate(2 * kTensorBytes));
};

void bare(benchmark::State& state, bool up, bool down) {
  const Caller caller;
  tier::Device& device = *caller.device;
  for ([[maybe_unused]] auto iteration : state) {
    for (size_t i = 0; i < kTensors; ++i) {
      const auto host = [&](size_t at) {
        return &caller.host->memory()[at % kTensors * kTensorBytes];
      };
      if (up)
        must(device.copy(device.upload_stream(), tier::Direction::kUp, caller.memory, host(i),
                         kTensorBytes));
      if (!down) continue;
      must(device.copy(device.download_stream(), tier::Direction::kDown, host(i + kTensors / 2),
                       caller.memory + kTensorBytes, kTensorBytes));
    }
    caller.finish(device.upload_stream());
    caller.finish(device.download_stream());
  }
  state.SetBytesProcessed(state.iterations() * kBytes * (up && down ? 2 : 1));
}
BENCHMARK_CAPTURE(bare, up, true, false)->UseRealTime();
BENCHMARK_CAPTURE(bare, down, false, true)->UseRealTime();
BENCHMARK_CAPTURE(bare, both, true, true)->UseRealTime();

// Weights go up in a cycle that the device cannot hold. Gradients come down and are summed.
void engine(benchmark::State& state, bool up) {
  const Caller caller;
  const DeviceStream stream = caller.device->upload_stream();
  Engine trainer = must(
      Engine::create({.host_budget = Bytes::gib(4), .device_budget = Bytes(8 * kTensorBytes)}));
  must(trainer.use_device());
  std::vector<Parameter> parameters(kTensors);
  for (Parameter& parameter : parameters) {
    parameter = must(trainer.add_parameter({"weights", DType::kBFloat16, kTensorBytes / 2}));
  }
  const auto pass = [&] {
    for (const Parameter& parameter : parameters) {
      if (up) {
        (void)must(trainer.lease(parameter.weights, Access::kRead, stream));
      } else {
        must(trainer.clear(parameter.gradient));
        must(trainer.accumulate(parameter.gradient, {caller.memory, kTensorBytes}, stream));
      }
    }
    must(trainer.synchronize());
    const Stats stats = trainer.stats();
    return static_cast<int64_t>(stats.uploaded_bytes + stats.downloaded_bytes);
  };
  pass();
  const int64_t before = pass();
  int64_t after = before;
  for ([[maybe_unused]] auto iteration : state) after = pass();
  state.SetBytesProcessed(after - before);
}
BENCHMARK_CAPTURE(engine, weights_up, true)->UseRealTime();
BENCHMARK_CAPTURE(engine, gradients_down, false)->UseRealTime();

}  // namespace
}  // namespace spillway::bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  try {
    benchmark::RunSpecifiedBenchmarks();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
