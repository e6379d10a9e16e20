// Changes the prefetch depth of a run that is under way, and prints what each value does. The
// weights come out the same whatever the values are.
//
//   sweep_threshold [SPILL_DIR]

#include <spillway/engine.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

namespace {

using spillway::Bytes;
using Clock = std::chrono::steady_clock;

constexpr int kLayers = 32;
constexpr size_t kElements = 256 << 10;
constexpr int kStepsEach = 3;

void check(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "sweep_threshold: %s\n", std::string(status.message()).c_str());
  std::exit(1);
}

// A sleep stands in for the layer's work on an accelerator.
void compute(spillway::Engine& engine, const spillway::Parameter& layer) {
  const absl::StatusOr<spillway::Lease> weights = engine.lease(layer.weights);
  check(weights.status());
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void take_step(spillway::Engine& engine, const std::vector<spillway::Parameter>& layers) {
  static const std::vector<float> gradient(kElements, 1);
  for (const spillway::Parameter& layer : layers) compute(engine, layer);
  for (size_t i = layers.size(); i-- > 0;) {
    compute(engine, layers[i]);
    check(engine.clear(layers[i].gradient));
    check(engine.accumulate(layers[i].gradient, std::as_bytes(std::span(gradient))));
  }
  check(engine.step(layers, {}).status());
}

}  // namespace

int main(int argc, char** argv) {
  spillway::Config config{.host_budget = Bytes::mib(48), .chunk_size = Bytes::mib(1)};
  if (argc > 1) config.spill_dirs = {argv[1]};
  absl::StatusOr<spillway::Engine> engine = spillway::Engine::create(config);
  check(engine.status());
  std::vector<spillway::Parameter> layers;
  for (int i = 0; i < kLayers; ++i) {
    const auto layer =
        engine->add_parameter({.name = "layer" + std::to_string(i), .elements = kElements});
    check(layer.status());
    layers.push_back(*layer);
  }
  for (int step = 0; step < 2; ++step) take_step(*engine, layers);

  std::printf("%14s %10s %10s %16s\n", "prefetch_depth", "ms/step", "ms waited", "read on demand");
  for (const Bytes depth : {Bytes(0), Bytes::mib(1), Bytes::mib(4), Bytes::mib(12)}) {
    spillway::Thresholds thresholds = engine->thresholds();
    thresholds.prefetch_depth = depth;
    check(engine->set_thresholds(thresholds));

    const spillway::Stats before = engine->stats();
    const Clock::time_point start = Clock::now();
    for (int step = 0; step < kStepsEach; ++step) take_step(*engine, layers);
    const std::chrono::duration<double, std::milli> taken = Clock::now() - start;
    const spillway::Stats after = engine->stats();
    const Bytes on_demand((after.demand_read_bytes - before.demand_read_bytes) / kStepsEach);
    std::printf("%14s %10.0f %10.0f %16s\n", to_string(depth).c_str(), taken.count() / kStepsEach,
                1e3 * (after.stalls.seconds() - before.stalls.seconds()) / kStepsEach,
                to_string(on_demand).c_str());
  }
  check(engine->synchronize());
}
