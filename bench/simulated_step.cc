// The real engine and Adam between a MODELLED drive and a SIMULATED GPU, at a fraction of the size
// of a 7B model in bf16 on a 24 GiB card with 32 GiB of RAM. It sweeps the device's compute time,
// with and without the update under backward.

#include <absl/strings/str_format.h>

#include <CLI/CLI.hpp>
#include <iostream>
#include <random>

#include "bench/modelled_drive.h"
#include "bench/must.h"
#include "bench/timeline.h"
#include "core/checksum.h"
#include "core/float16.h"
#include "engine/components.h"
#include "engine/plan/forecast.h"
#include "tests/tier/device/simulated_device.h"

namespace spillway::bench {
namespace {

using testing::SimulatedGpu;
using Clock = Timeline::Clock;

constexpr uint64_t kScale = 128;
constexpr uint64_t kCardBytes = Bytes::gib(24).count() / kScale;
constexpr uint64_t kActivationBytes = Bytes::gib(6).count() / kScale;
constexpr uint64_t kHostBytes = Bytes::gib(28).count() / kScale;  // the rest is the system's
constexpr double kLinkOverDrive = 4;  // PCIe 4.0 x16 over one fast NVMe drive
constexpr int kLayers = 32;
constexpr uint64_t kAttentionElements = (uint64_t{64} << 20) / kScale;
constexpr uint64_t kMlpElements = 2 * kAttentionElements;  // the embedding and the head too
constexpr uint64_t kParameters = kLayers * (kAttentionElements + kMlpElements) + 2 * kMlpElements;
// By then the store knows the order of use and the drive's rates, and the logs have their length.
constexpr int kWarmUpSteps = 12;

// The gradient norms of a fine-tune of GPT-2 in bf16, with 256 tokens a step at a rate of 2e-5.
// They are repeated as needed.
constexpr std::array kNorms = {30.98, 25.13, 23.52, 29.0,  17.87, 18.49, 30.95, 18.12, 11.35, 14.93,
                               17.37, 14.52, 13.92, 13.28, 9.74,  15.15, 14.43, 12.88, 7.34,  19.15,
                               15.44, 18.38, 16.36, 16.54, 12.56, 16.38, 15.68, 12.84, 9.78,  13.54,
                               12.7,  15.94, 14.79, 14.97, 12.84, 5.55,  7.1,   13.05, 13.23, 14.57,
                               13.53, 14.28, 12.27, 14.12, 18.18, 14.57, 7.0,   13.49, 10.55, 15.97,
                               12.63, 13.89, 13.22, 15.05, 14.72, 15.82, 15.19, 14.86, 14.32, 13.0,
                               13.65, 12.72, 13.85, 12.52, 13.65, 14.82, 14.98, 15.92};

// The drive's time for a step's least traffic. The whole budget holds the weights, the gradients
// and as much state as they leave room for, and the log has its best length.
double least_drive_seconds(const tier::DriveRates& drive) {
  const engine::LogLoad load{2.0 * kParameters, 2.0 * kParameters, 10.0 * kParameters};
  const double spilled = 1 - (kHostBytes - 4.0 * kParameters) / load.state_bytes;
  double least = HUGE_VAL;
  for (int length = 1; length <= engine::kMaxLogLength; ++length) {
    const auto [read, written] = load.traffic(length);
    least = std::min(least, spilled * drive.seconds_for(read, written));
  }
  return least;
}

struct Figures {
  double seconds = 0;
  double read_bytes = 0;  // for each parameter
  double written_bytes = 0;
  double ahead_share = 0;
  uint64_t wrong_guesses = 0;
};

class Trainer {
 public:
  Trainer(const Config& config, tier::DriveRates drive)
      : engine_(must(engine::Components::create(config, nullptr, {[drive](auto real) {
                                                  return std::make_unique<ModelledDrive>(
                                                      std::move(real), drive);
                                                }}))) {
    testing::replace_simulated_gpu(
        {.memory_bytes = kCardBytes,
         .link_bytes_per_second = kLinkOverDrive * drive.read_bytes_per_second,
         .latency = std::chrono::microseconds(10),
         .jitter = {},
         .poison = false});
    gpu_ = testing::simulated_gpu();
    stream_ = {gpu_->create_stream()};
    gradients_ = gpu_->allocate(kActivationBytes);
    must(engine_.use_device());
    std::mt19937 random;
    std::ranges::generate(noise_, [&] { return std::normal_distribution<float>()(random); });
    add("0.embedding", kMlpElements);
    for (int layer = 1; layer <= kLayers; ++layer) {
      add(std::to_string(layer) + ".attention", kAttentionElements);
      add(std::to_string(layer) + ".mlp", kMlpElements);
    }
    add(std::to_string(kLayers + 1) + ".head", kMlpElements);
    // Each gradient is another part of these values, which have a norm of 1 over the model.
    auto* const values = reinterpret_cast<uint16_t*>(gpu_->view(gradients_, 2 * noise_.size()));
    for (size_t i = 0; i < noise_.size(); ++i)
      values[i] = float_to_bf16(noise_[i] / std::sqrt(static_cast<float>(kParameters)));
  }
  ~Trainer() { gpu_->finish(testing::simulated(stream_)); }

  // Forward takes a third of the compute time. Returns when step() has.
  void step(double compute_seconds, Timeline* timeline = nullptr) {
    for (size_t i = 0; i < parameters_.size(); ++i) compute(i, compute_seconds / 3, timeline);
    for (size_t i = parameters_.size(); i-- > 0;) {
      compute(i, compute_seconds * 2 / 3, timeline);
      must(engine_.accumulate(
          parameters_[i].gradient,
          {gradients_ + 2 * (offsets_() % kMlpElements), 2 * specs_[i].elements}, stream_));
    }
    // The scale is that of a gradient with the fine-tune's norm, clipped to 1.
    surprise_ = surprises ? surprise_ * 8 : 1;
    must(engine_.clip_grad_norm(parameters_, 1 / (kNorms[steps_ % kNorms.size()] * surprise_)));
    must(engine_.step(parameters_, {.lr = 2e-5 * std::cos(++steps_ / 1000.0)}));
    for (const Parameter& parameter : parameters_) must(engine_.clear(parameter.gradient));
  }

  // The first step is not timed, since the one before it may have had another compute time.
  Figures measure(double compute_seconds, int steps) {
    step(compute_seconds);
    const Stats before = engine_.stats();
    const Stopwatch watch;
    for (int i = 0; i < steps; ++i) step(compute_seconds);
    const double seconds = watch.seconds() / steps;
    const Stats after = engine_.stats();
    const auto each = [&](uint64_t Stats::* count) {
      return static_cast<double>(after.*count - before.*count) / steps / kParameters;
    };
    return {seconds, each(&Stats::disk_read_bytes), each(&Stats::disk_written_bytes),
            each(&Stats::ahead_elements), after.wrong_guesses - before.wrong_guesses};
  }

  // Of some weights from each kernel so far.
  uint64_t checksum_of_seen() {
    gpu_->finish(testing::simulated(stream_));
    return seen_;
  }

  // While this is set, the scale falls further at each step than any guess allows.
  bool surprises = false;

 private:
  void add(const std::string& name, uint64_t elements) {
    parameters_.push_back(must(
        engine_.add_parameter(specs_.emplace_back(TensorSpec{name, DType::kBFloat16, elements}))));
    const Lease lease = must(engine_.lease(parameters_.back().weights, Access::kOverwrite));
    const size_t first = offsets_() % kMlpElements;
    for (size_t i = 0; i < elements; ++i)
      lease.as<uint16_t>()[i] = float_to_bf16(0.02F * noise_[first + i]);
  }

  void compute(size_t index, double pass_seconds, Timeline* timeline) {
    constexpr size_t kSeenBytes = 4096;
    const TensorSpec& spec = specs_[index];
    const SimulatedGpu::Seconds duration(pass_seconds * static_cast<double>(spec.elements) /
                                         kParameters);
    const Lease lease = must(engine_.lease(parameters_[index].weights, Access::kRead, stream_));
    const size_t first = offsets_() % (lease.bytes().size() - kSeenBytes);
    const std::byte* const some = gpu_->view(&lease.bytes()[first], kSeenBytes);
    gpu_->launch(testing::simulated(stream_), duration, [=, this, &spec](Clock::time_point start) {
      seen_ += checksum({some, kSeenBytes});
      if (timeline == nullptr) return;
      timeline->add("compute", spec.name, start,
                    start + std::chrono::duration_cast<Clock::duration>(duration));
    });
  }

  Engine engine_;
  std::shared_ptr<SimulatedGpu> gpu_;
  DeviceStream stream_;
  std::vector<float> noise_ = std::vector<float>(2 * kMlpElements);
  std::mt19937 offsets_;
  std::byte* gradients_ = nullptr;
  std::vector<TensorSpec> specs_;
  std::vector<Parameter> parameters_;
  int steps_ = 0;
  double surprise_ = 1;
  std::atomic<uint64_t> seen_ = 0;
};

struct Point {
  double compute_over_drive = 1;
  int steps = 0;
  bool surprises = false;
};

struct Options {
  Config config{.host_budget = Bytes(kHostBytes)};
  tier::DriveRates drive;
  std::vector<Point> points;
  std::string trace;
};

double planned_seconds(const Options& options, double compute_seconds) {
  Config config = options.config;
  config.device_budget = Bytes(kCardBytes - kActivationBytes);
  const engine::Workload workload{{{DType::kBFloat16, kAttentionElements, kLayers},
                                   {DType::kBFloat16, kMlpElements, kLayers + 2}}};
  const engine::Rates rates{
      .disk_bytes_per_second = options.drive.read_bytes_per_second,
      .link_bytes_per_second = kLinkOverDrive * options.drive.read_bytes_per_second,
      .pass_seconds = compute_seconds,
      .drive = options.drive};
  return engine::step_seconds(engine::forecast(must(Settings::resolve(config)), workload, rates),
                              workload, rates);
}

void trace_one_step(Trainer& trainer, double compute_seconds, const std::string& path) {
  static Timeline timeline;  // spans may end after this returns
  set_trace_sink(&timeline);
  trainer.step(compute_seconds);
  const Clock::time_point start = Clock::now();
  trainer.step(compute_seconds, &timeline);
  timeline.keep(start, Clock::now());
  set_trace_sink(nullptr);
  std::cout << "\nOne step whose compute time equals the drive's.\n\n";
  timeline.print(std::cout);
  if (!path.empty()) timeline.save(path);
}

// Without surprises, Spillway has its default. With them it would soon stop guessing, so it is made
// to go on. Returns the checksum of what the kernels saw.
uint64_t sweep(const Options& options, std::span<const Point> points, bool ahead) {
  Config config = options.config;
  if (!ahead || points[0].surprises) config.update_ahead = ahead;
  const double drive_seconds = least_drive_seconds(options.drive);
  Trainer trainer(config, options.drive);
  for (int i = 0; i < kWarmUpSteps; ++i) trainer.step(0);
  for (const auto& [ratio, steps, surprises] : points) {
    trainer.surprises = surprises;
    const double compute_seconds = ratio * drive_seconds;
    const Figures run = trainer.measure(compute_seconds, steps);
    Options planned = options;
    planned.config = config;
    absl::PrintF("| %s | %g | %.2f | %.2f | %.0f%% | %.1f | %.1f | %.0f%% | %d of %d | %s |\n",
                 !ahead      ? "Off"
                 : surprises ? "On, all wrong"
                             : "On",
                 ratio, run.seconds, run.seconds / std::max(compute_seconds, drive_seconds),
                 100 * compute_seconds / run.seconds, run.read_bytes, run.written_bytes,
                 100 * run.ahead_share, run.wrong_guesses, steps,
                 surprises ? ""
                           : absl::StrFormat(
                                 "%.2f", planned_seconds(planned, compute_seconds) / run.seconds));
    std::fflush(stdout);
  }
  const uint64_t seen = trainer.checksum_of_seen();
  if (ahead && !points[0].surprises) trace_one_step(trainer, drive_seconds, options.trace);
  return seen;
}

void run(const Options& options, bool only_ahead) {
  absl::PrintF(
      "MODELLED DRIVE, SIMULATED GPU. %.0fM parameters. The drive's time is %.2f s a step.\n\n"
      "| Ahead | Compute ÷ drive time | s/step | Step ÷ the longer | GPU busy | Bytes read "
      "| Bytes written | Done ahead | Wrong guesses | Planned ÷ taken |\n"
      "|---|---|---|---|---|---|---|---|---|---|\n",
      kParameters / 1e6, least_drive_seconds(options.drive));
  if (only_ahead) {
    sweep(options, options.points, true);
    return;
  }
  const uint64_t expected = sweep(options, options.points, false);
  const Point wrong{1, 7, true};
  sweep(options, {&wrong, 1}, true);
  if (sweep(options, options.points, true) != expected)
    throw std::runtime_error("working ahead has changed the weights that the kernels saw");
}

}  // namespace
}  // namespace spillway::bench

int main(int argc, char** argv) {
  CLI::App app(
      "Times training steps on a modelled drive and GPU, beside the least that they take.");
  spillway::bench::Options options;
  std::vector<double> ratios = {0.25, 0.5, 1, 2, 4};
  double read_megabytes = 1400;
  double written_megabytes = 400;
  bool only_ahead = false;
  app.add_option("--spill-dir", options.config.spill_dirs, "A folder on each drive to spill to");
  app.add_option("--trace", options.trace, "Writes one step here, for Perfetto");
  app.add_flag("--only-ahead", only_ahead, "Leaves out the runs that it is compared with");
  app.option_defaults()->always_capture_default();
  app.add_option("--ratios", ratios, "Of the compute time to the drive's")
      ->check(CLI::PositiveNumber);
  app.add_option("--read-rate", read_megabytes, "In MB/s")->check(CLI::PositiveNumber);
  app.add_option("--write-rate", written_megabytes, "In MB/s")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  options.drive = {read_megabytes * 1e6, written_megabytes * 1e6};
  // A wrong guess costs most where the two times are equal, so that point has the most steps.
  for (const double ratio : ratios) options.points.push_back({ratio, ratio == 1 ? 28 : 7});
  try {
    spillway::bench::run(options, only_ahead);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
