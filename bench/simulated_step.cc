// Times the trainer of simulated_trainer.h. It sweeps the device's compute time, with and without
// the update under backward, or with micro-batches that take turns and that do not.

#include <absl/strings/str_format.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "bench/simulated_trainer.h"

namespace spillway::bench {
namespace {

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

double planned_seconds(const Options& options, double compute_seconds,
                       const MicroBatches& batches = {}) {
  Config config = options.config;
  config.device_budget = Bytes(kCardBytes - kActivationBytes);
  engine::Workload workload{{{DType::kBFloat16, kAttentionElements, kLayers},
                             {DType::kBFloat16, kMlpElements, kLayers + 2}},
                            batches.count};
  if (batches.interleaved) workload.activation_bytes = batches.saved_bytes;
  const engine::Rates rates{
      .disk_bytes_per_second = options.drive.read_bytes_per_second,
      .link_bytes_per_second = kLinkOverDrive * options.drive.read_bytes_per_second,
      .pass_seconds = compute_seconds / static_cast<double>(batches.count),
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

// The plain loop gives the store no activations, so one run of it serves for all their sizes.
void compare_micro_batches(const Options& options, uint64_t count,
                           const std::vector<uint64_t>& saved_mib) {
  const double drive_seconds = least_drive_seconds(options.drive);
  absl::PrintF(
      "MODELLED DRIVE, SIMULATED GPU. %d micro-batches. The drive's time is %.2f s a step.\n\n"
      "| Compute ÷ drive time | Each saves, MiB | Group | s/step | ÷ the plain loop's | GPU busy "
      "| Bytes read | Bytes written | Trips up | Trips down | Done ahead | Wrong guesses "
      "| Planned ÷ taken |\n"
      "|---|---|---|---|---|---|---|---|---|---|---|---|---|\n",
      count, drive_seconds);
  Trainer trainer(options.config, options.drive);
  for (int i = 0; i < kWarmUpSteps; ++i) trainer.step(0);
  for (const auto& [ratio, steps, surprises] : options.points) {
    const double compute_seconds = ratio * drive_seconds;
    double plain_seconds = 0;
    for (size_t i = 0; i <= saved_mib.size(); ++i) {
      const MicroBatches& batches = trainer.micro_batches = {
          count, i > 0, i > 0 ? Bytes::mib(saved_mib[i - 1]).count() / kScale : 0};
      // The store has to learn another order, and stop resting from the guesses that were wrong.
      for (int warm = 0; warm < (i == 1 ? kWarmUpSteps : 1); ++warm) trainer.step(compute_seconds);
      const Figures run = trainer.measure(compute_seconds, i == 0 ? std::min(steps, 7) : steps);
      if (i == 0) plain_seconds = run.seconds;
      absl::PrintF(
          "| %g | %s | %d | %.2f | %.2f | %.0f%% | %.1f | %.1f | %.1f | %.1f | %.0f%% | %d | %.2f "
          "|\n",
          ratio, i > 0 ? std::to_string(saved_mib[i - 1]) : "Plain loop", run.group_size,
          run.seconds, run.seconds / plain_seconds, 100 * compute_seconds / run.seconds,
          run.read_bytes, run.written_bytes, run.trips_up, run.trips_down, 100 * run.ahead_share,
          run.wrong_guesses, planned_seconds(options, compute_seconds, batches) / run.seconds);
      std::fflush(stdout);
    }
  }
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
  uint64_t micro_batches = 1;
  std::vector<uint64_t> saved_mib = {0, 128, 512, 2048};
  app.add_option("--spill-dir", options.config.spill_dirs, "A folder on each drive to spill to");
  app.add_option("--trace", options.trace, "Writes one step here, for Perfetto");
  app.add_flag("--only-ahead", only_ahead, "Leaves out the runs that it is compared with");
  app.option_defaults()->always_capture_default();
  app.add_option("--ratios", ratios, "Of the compute time to the drive's")
      ->check(CLI::PositiveNumber);
  app.add_option("--micro-batches", micro_batches, "With more than 1, it compares their orders")
      ->check(CLI::PositiveNumber);
  app.add_option("--activations", saved_mib, "The MiB that each of those saves, at full size");
  app.add_option("--read-rate", read_megabytes, "In MB/s")->check(CLI::PositiveNumber);
  app.add_option("--write-rate", written_megabytes, "In MB/s")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  options.drive = {read_megabytes * 1e6, written_megabytes * 1e6};
  // A wrong guess costs most where the two times are equal, so that point has the most steps.
  for (const double ratio : ratios) options.points.push_back({ratio, ratio == 1 ? 28 : 7});
  try {
    micro_batches > 1 ? spillway::bench::compare_micro_batches(options, micro_batches, saved_mib)
                      : spillway::bench::run(options, only_ahead);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
