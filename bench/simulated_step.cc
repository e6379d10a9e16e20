// The real engine, drive and Adam against a SIMULATED GPU, at 1/32 of the size of a 7B model in
// bf16 on a 24 GiB card with 32 GiB of RAM. It sweeps the device's compute time and prints a table.

#include <absl/strings/str_format.h>
#include <spillway/engine.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "bench/drive_probe.h"
#include "bench/must.h"
#include "bench/timeline.h"
#include "core/float16.h"
#include "core/stopwatch.h"
#include "tests/tier/device/simulated_device.h"

namespace spillway::bench {
namespace {

using testing::SimulatedGpu;
using Clock = Timeline::Clock;

constexpr uint64_t kScale = 32;
constexpr uint64_t kCardBytes = Bytes::gib(24).count() / kScale;
constexpr uint64_t kActivationBytes = Bytes::gib(6).count() / kScale;
constexpr uint64_t kHostBytes = Bytes::gib(28).count() / kScale;  // the rest is the system's
constexpr double kLinkOverDrive = 4;  // PCIe 4.0 x16 over one fast NVMe drive
constexpr int kLayers = 32;
constexpr uint64_t kAttentionElements = (uint64_t{64} << 20) / kScale;
constexpr uint64_t kMlpElements = 2 * kAttentionElements;  // the embedding and the head too
constexpr uint64_t kParameters = kLayers * (kAttentionElements + kMlpElements) + 2 * kMlpElements;
constexpr uint64_t kStateBytes = 12 * kParameters;
constexpr uint64_t kGradientBytes = 2 * kParameters;
// Every step moves every weight by exactly this.
constexpr float kLearningRate = 1.0F / 128;

// The least that a step without a log of optimizer state can take. The budget holds the gradients
// and as much state as they leave room for, and the rest of the state is read and written. Clipping
// holds the update back until backward has ended, and backward cannot begin before the update ends.
// Only the state that is evicted for the next gradients can be written during backward.
struct Floor {
  static constexpr double kStepBytes = 2.0 * (kStateBytes + kGradientBytes - kHostBytes);
  static constexpr double kUpdateBytes = kStepBytes - kGradientBytes;

  double drive_seconds() const { return kStepBytes / drive_bytes_per_second; }
  double seconds(double compute_seconds) const {
    const double update = kUpdateBytes / drive_bytes_per_second;
    return std::max(drive_seconds(),
                    std::max(update, compute_seconds / 3) + compute_seconds * 2 / 3);
  }

  double drive_bytes_per_second;
};

class Trainer {
 public:
  Trainer(const std::vector<std::filesystem::path>& folders, double drive_bytes_per_second)
      : engine_(must(Engine::create(
            {.host_budget = Bytes(kHostBytes), .spill_dirs = folders, .log_length = 1}))) {
    testing::replace_simulated_gpu(
        {.memory_bytes = kCardBytes,
         .link_bytes_per_second = kLinkOverDrive * drive_bytes_per_second,
         .latency = std::chrono::microseconds(10),
         .jitter = {},
         .poison = false});
    gpu_ = testing::simulated_gpu();
    stream_ = {gpu_->create_stream()};
    gradient_ = gpu_->allocate(kActivationBytes);
    std::fill_n(reinterpret_cast<uint16_t*>(gpu_->view(gradient_, 2 * kMlpElements)), kMlpElements,
                float_to_bf16(-1));
    must(engine_.use_device());
    add("0.embedding", kMlpElements);
    for (int layer = 1; layer <= kLayers; ++layer) {
      add(std::to_string(layer) + ".attention", kAttentionElements);
      add(std::to_string(layer) + ".mlp", kMlpElements);
    }
    add(std::to_string(kLayers + 1) + ".head", kMlpElements);
  }
  ~Trainer() { gpu_->finish(testing::simulated(stream_)); }

  // Forward takes a third of the compute time. Returns when step() has.
  void step(double compute_seconds, Timeline* timeline = nullptr) {
    for (size_t i = 0; i < parameters_.size(); ++i) compute(i, compute_seconds / 3, timeline);
    for (size_t i = parameters_.size(); i-- > 0;) {
      compute(i, compute_seconds * 2 / 3, timeline);
      must(engine_.accumulate(parameters_[i].gradient, {gradient_, 2 * specs_[i].elements},
                              stream_));
    }
    must(engine_.clip_grad_norm(parameters_, 1));
    must(engine_.step(parameters_, {.lr = kLearningRate, .eps = 0, .weight_decay = 0}));
    for (const Parameter& parameter : parameters_) must(engine_.clear(parameter.gradient));
    ++steps_;
    if (stale_) throw std::runtime_error("a kernel saw weights that were not those of its step");
  }

  void synchronize() { must(engine_.synchronize()); }
  Stats stats() const { return engine_.stats(); }

 private:
  void add(const std::string& name, uint64_t elements) {
    parameters_.push_back(must(
        engine_.add_parameter(specs_.emplace_back(TensorSpec{name, DType::kBFloat16, elements}))));
  }

  void compute(size_t index, double pass_seconds, Timeline* timeline) {
    const TensorSpec& spec = specs_[index];
    const SimulatedGpu::Seconds duration(pass_seconds * static_cast<double>(spec.elements) /
                                         kParameters);
    const Lease lease = must(engine_.lease(parameters_[index].weights, Access::kRead, stream_));
    const auto* last =
        reinterpret_cast<const uint16_t*>(gpu_->view(&lease.as<uint16_t>().back(), 2));
    const uint16_t expected = float_to_bf16(kLearningRate * static_cast<float>(steps_));
    gpu_->launch(testing::simulated(stream_), duration, [=, this, &spec](Clock::time_point start) {
      if (*last != expected) stale_ = true;
      if (timeline == nullptr) return;
      timeline->add("compute", spec.name, start,
                    start + std::chrono::duration_cast<Clock::duration>(duration));
    });
  }

  Engine engine_;
  std::shared_ptr<SimulatedGpu> gpu_;
  DeviceStream stream_;
  std::byte* gradient_ = nullptr;
  std::vector<TensorSpec> specs_;
  std::vector<Parameter> parameters_;
  int steps_ = 0;
  std::atomic<bool> stale_ = false;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

struct Point {
  double compute_over_drive;
  std::vector<double> rates_alone;
  std::vector<double> rates;
  std::vector<double> seconds;
  std::vector<double> over_floor;
  std::vector<double> over_floor_alone;
  std::vector<double> busy;
  std::vector<double> bytes_per_parameter;
};

// The drive's speed drifts, so it is measured again before each run.
void measure(Point& point, Trainer& trainer, DriveProbe& probe) {
  constexpr int kSteps = 3;
  trainer.synchronize();
  const Floor alone{probe.bytes_per_second()};
  const Floor floor{probe.bytes_per_second(kParameters / Floor::kUpdateBytes)};
  const double compute_seconds = point.compute_over_drive * floor.drive_seconds();
  trainer.step(0);  // leaves an update in flight, as each timed step does
  const Stats before = trainer.stats();
  const Stopwatch watch;
  for (int i = 0; i < kSteps; ++i) trainer.step(compute_seconds);
  const double seconds = watch.seconds() / kSteps;
  const Stats after = trainer.stats();
  const uint64_t moved = after.disk_read_bytes + after.disk_written_bytes - before.disk_read_bytes -
                         before.disk_written_bytes;
  point.rates.push_back(floor.drive_bytes_per_second);
  point.seconds.push_back(seconds);
  point.over_floor.push_back(seconds / floor.seconds(compute_seconds));
  point.rates_alone.push_back(alone.drive_bytes_per_second);
  point.over_floor_alone.push_back(seconds / alone.seconds(compute_seconds));
  point.busy.push_back(compute_seconds / seconds);
  point.bytes_per_parameter.push_back(static_cast<double>(moved) / kSteps / kParameters);
}

void print(const std::vector<Point>& points) {
  absl::PrintF(
      "SIMULATED GPU. %.0fM parameters. The least disk traffic is %.1f bytes a parameter.\n\n",
      kParameters / 1e6, Floor::kStepBytes / kParameters);
  std::cout << "| Compute ÷ drive time | s/step | Device busy | Disk bytes/parameter "
               "| Drive beside Adam, GB/s | Step ÷ floor | Range "
               "| Drive alone, GB/s | Step ÷ floor at that rate "
               "|\n|---|---|---|---|---|---|---|---|---|\n";
  for (const Point& point : points) {
    const auto [least, most] = std::ranges::minmax(point.over_floor);
    absl::PrintF("| %g | %.2f | %.0f%% | %.1f | %.1f | %.2f | %.2f to %.2f | %.1f | %.2f |\n",
                 point.compute_over_drive, median(point.seconds), 100 * median(point.busy),
                 median(point.bytes_per_parameter), median(point.rates) / 1e9,
                 median(point.over_floor), least, most, median(point.rates_alone) / 1e9,
                 median(point.over_floor_alone));
  }
}

void trace_one_step(Trainer& trainer, double compute_seconds, const std::string& path) {
  static Timeline timeline;  // spans may end after this returns
  set_trace_sink(&timeline);
  trainer.step(compute_seconds);
  const Clock::time_point start = Clock::now();
  trainer.step(compute_seconds, &timeline);
  timeline.keep(start, Clock::now());
  set_trace_sink(nullptr);
  absl::PrintF("\nOne step at 4. The device computed another layer for %.0f%% of Adam's time.\n\n",
               100 * timeline.overlap());
  timeline.print(std::cout);
  if (!path.empty()) timeline.save(path);
}

void run(const std::vector<std::filesystem::path>& folders, int rounds, const std::string& trace) {
  DriveProbe probe(folders, kStateBytes, kHostBytes);
  const Floor first{probe.bytes_per_second()};
  Trainer trainer(folders, first.drive_bytes_per_second);
  for (int i = 0; i < 2; ++i) trainer.step(0);
  std::vector<Point> points = {{0.25}, {0.5}, {1}, {2}, {4}};
  for (int round = 1; round <= rounds; ++round) {
    std::cerr << "==> Round " << round << " of " << rounds << '\n';
    for (Point& point : points) measure(point, trainer, probe);
  }
  print(points);
  trace_one_step(trainer, 4 * first.drive_seconds(), trace);
}

}  // namespace
}  // namespace spillway::bench

int main(int argc, char** argv) {
  CLI::App app(
      "Times training steps against a simulated GPU, beside the least that they can take.");
  std::vector<std::filesystem::path> folders;
  int rounds = 5;
  std::string trace;
  app.add_option("--spill-dir", folders, "A folder on each drive to spill to");
  // Beyond this, bf16 weights no longer show each step exactly.
  app.add_option("--rounds", rounds, "Sweeps")->check(CLI::Range(1, 12))->capture_default_str();
  app.add_option("--trace", trace, "Writes one step here, for Perfetto");
  CLI11_PARSE(app, argc, argv);
  try {
    spillway::bench::run(folders, rounds, trace);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
