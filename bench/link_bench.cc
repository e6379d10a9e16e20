// The link to the GPU: bare copies, and the same bytes through the engine.
#include <benchmark/benchmark.h>
#include <spillway/engine.h>

#include <iostream>

#include "bench/link.h"
#include "bench/must.h"
#include "tier/device/device.h"
#include "tier/host/arena.h"

namespace spillway::bench {
namespace {

constexpr size_t kTensors = 64;

uint64_t scaled_mib(uint64_t mib) {
  static const uint64_t scale = set_up_link();
  return Bytes::mib(mib).count() / scale;
}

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

  const uint64_t tensor_bytes = scaled_mib(16);
  const std::unique_ptr<tier::Device> device = must(tier::open_device(0));
  std::unique_ptr<tier::Arena> host = must(tier::Arena::create(kTensors * tensor_bytes));
  std::byte* const memory = must(device->allocate(2 * tensor_bytes));
};

void bare(benchmark::State& state, bool up, bool down) {
  const Caller caller;
  const uint64_t bytes = caller.tensor_bytes;
  tier::Device& device = *caller.device;
  for ([[maybe_unused]] auto iteration : state) {
    for (size_t i = 0; i < kTensors; ++i) {
      const auto host = [&](size_t at) { return &caller.host->memory()[at % kTensors * bytes]; };
      if (up)
        must(device.copy(device.upload_stream(), tier::Direction::kUp, caller.memory, host(i),
                         bytes));
      if (!down) continue;
      must(device.copy(device.download_stream(), tier::Direction::kDown, host(i + kTensors / 2),
                       caller.memory + bytes, bytes));
    }
    caller.finish(device.upload_stream());
    caller.finish(device.download_stream());
  }
  state.SetBytesProcessed(state.iterations() * static_cast<int64_t>(kTensors * bytes) *
                          (up && down ? 2 : 1));
}
BENCHMARK_CAPTURE(bare, up, true, false)->UseRealTime();
BENCHMARK_CAPTURE(bare, down, false, true)->UseRealTime();
BENCHMARK_CAPTURE(bare, both, true, true)->UseRealTime();

// Weights go up in a cycle that the device cannot hold. Gradients come down and are summed.
void engine(benchmark::State& state, bool up, bool down) {
  const Caller caller;
  const uint64_t bytes = caller.tensor_bytes;
  const DeviceStream stream = caller.device->upload_stream();
  Engine trainer = must(Engine::create({.host_budget = Bytes(scaled_mib(4096)),
                                        .device_budget = Bytes(16 * bytes),
                                        .chunk_size = Bytes(scaled_mib(4))}));
  must(trainer.use_device());
  std::vector<Parameter> parameters(kTensors);
  for (Parameter& parameter : parameters) {
    parameter = must(trainer.add_parameter({"weights", DType::kBFloat16, bytes / 2}));
  }
  const auto owner = std::make_shared<int>();
  // Some weights stay on the device, so gradients follow the uploads to load both ways alike.
  const auto is_behind = [&](uint64_t handed_bytes) {
    return !up || handed_bytes < trainer.stats().uploaded_bytes;
  };
  uint64_t handed_bytes = 0;
  const auto pass = [&] {
    for (const Parameter& parameter : parameters) {
      if (up) (void)must(trainer.lease(parameter.weights, Access::kRead, stream));
      if (!down || !is_behind(handed_bytes)) continue;
      must(trainer.clear(parameter.gradient));
      must(trainer.accumulate(parameter.gradient, {caller.memory, bytes}, 0, stream, owner));
      handed_bytes += bytes;
    }
    const Stats stats = trainer.stats();
    return static_cast<int64_t>(stats.uploaded_bytes + stats.downloaded_bytes);
  };
  pass();
  const int64_t before = pass();
  int64_t after = before;
  for ([[maybe_unused]] auto iteration : state) after = pass();
  state.SetBytesProcessed(after - before);
  must(trainer.synchronize());
}
BENCHMARK_CAPTURE(engine, up, true, false)->UseRealTime();
BENCHMARK_CAPTURE(engine, down, false, true)->UseRealTime();
BENCHMARK_CAPTURE(engine, both, true, true)->UseRealTime();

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
