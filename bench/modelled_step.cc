// Steps of the reference workload's tensors on a MODELLED drive, with and without a log of
// optimizer state. The passes only lease the weights and hand in gradients, so the drive is the
// limit.

#include <absl/strings/str_format.h>

#include <CLI/CLI.hpp>
#include <iostream>
#include <random>

#include "bench/modelled_drive.h"
#include "bench/must.h"
#include "core/checksum.h"
#include "core/stopwatch.h"
#include "engine/components.h"

namespace spillway::bench {
namespace {

constexpr uint64_t kWidth = 1024;
constexpr int kReferenceLayers = 24;
// By then the store knows the order of use and the drive's rates, and the logs have their length.
constexpr int kWarmUpSteps = 10;
// Both sides stop here, so that their weights can be compared.
constexpr int kAllSteps = kWarmUpSteps + engine::kMaxLogLength;

struct Figures {
  uint64_t log_length = 1;
  double seconds = 0;
  double read_bytes = 0;  // for each parameter
  double written_bytes = 0;
  double drive_seconds = 0;
  uint64_t weights_checksum = 0;
};

class Trainer {
 public:
  Trainer(const Config& config, int layers, tier::DriveRates rates)
      : rates_(rates),
        engine_(must(engine::Components::create(config, nullptr, {[rates](auto real) {
                                                  return std::make_unique<ModelledDrive>(
                                                      std::move(real), rates);
                                                }}))) {
    std::ranges::generate(values_, [random = std::mt19937()]() mutable {
      return static_cast<uint16_t>(0x3800 | (random() & 0x87ff));
    });
    for (int layer = 0; layer < layers; ++layer) {
      for (const uint64_t rows : {3 * kWidth, kWidth, 4 * kWidth, 4 * kWidth}) {
        for (const uint64_t elements : {rows * kWidth, rows}) {
          parameters_.push_back(must(engine_.add_parameter({"w", DType::kBFloat16, elements})));
          must(
              engine_.write(parameters_.back().weights, values_for(sizes_.emplace_back(elements))));
        }
      }
    }
  }

  // Each timed step runs from one call of step() to the next, and they make one cycle of the log.
  Figures measure() {
    while (steps_ < kWarmUpSteps) step();
    const Stats before = engine_.stats();
    const Stopwatch timed;
    const uint64_t count = before.log_length;
    for (uint64_t i = 0; i < count; ++i) step();
    const double seconds = timed.seconds();
    const Stats after = engine_.stats();
    const auto steps = static_cast<double>(count);
    const double read = static_cast<double>(after.disk_read_bytes - before.disk_read_bytes) / steps;
    const double written =
        static_cast<double>(after.disk_written_bytes - before.disk_written_bytes) / steps;
    const auto parameters = static_cast<double>(std::reduce(sizes_.begin(), sizes_.end()));

    while (steps_ < kAllSteps) step();
    Checksum sum;
    for (const Parameter& each : parameters_) sum.add(must(engine_.lease(each.weights)).bytes());
    return {after.log_length,
            seconds / steps,
            read / parameters,
            written / parameters,
            rates_.seconds_for(read, written),
            sum.finish()};
  }

 private:
  std::span<const std::byte> values_for(uint64_t elements) const {
    return std::as_bytes(std::span(values_).subspan(steps_, elements));
  }

  void step() {
    if (steps_++ > 0) must(engine_.step(parameters_, {}));
    for (const Parameter& each : parameters_) must(engine_.clear(each.gradient));
    for (const Parameter& each : parameters_) std::ignore = must(engine_.lease(each.weights));
    for (size_t i = parameters_.size(); i-- > 0;) {
      std::ignore = must(engine_.lease(parameters_[i].weights));
      must(engine_.accumulate(parameters_[i].gradient, values_for(sizes_[i])));
    }
    must(engine_.clip_grad_norm(parameters_, 1));
  }

  const tier::DriveRates rates_;
  Engine engine_;
  std::vector<uint16_t> values_ = std::vector<uint16_t>(4 * kWidth * kWidth + kAllSteps + 1);
  std::vector<Parameter> parameters_;
  std::vector<uint64_t> sizes_;
  int steps_ = 0;
};

void compare(Config config, int layers, const std::string& drive, tier::DriveRates rates) {
  for (const uint64_t reference_mib : {192, 768}) {
    config.host_budget = Bytes(Bytes::mib(reference_mib).count() * layers / kReferenceLayers);
    config.log_length = 1;
    const Figures without = Trainer(config, layers, rates).measure();
    config.log_length.reset();
    const Figures with = Trainer(config, layers, rates).measure();
    if (with.weights_checksum != without.weights_checksum)
      throw std::runtime_error("the log has changed the weights");
    for (const Figures& each : {without, with}) {
      absl::PrintF("| %s | %d | %d | %.1f | %.1f | %.2f | %.2f | %.2f |\n", drive, reference_mib,
                   each.log_length, each.read_bytes, each.written_bytes, each.seconds,
                   each.seconds / each.drive_seconds, without.seconds / each.seconds);
    }
  }
}

}  // namespace
}  // namespace spillway::bench

int main(int argc, char** argv) {
  CLI::App app("Times steps on a modelled drive, with and without a log of optimizer state.");
  spillway::Config config;
  int layers = 3;
  double megabytes = 1400;
  app.add_option("--spill-dir", config.spill_dirs, "A folder on each drive to spill to");
  app.option_defaults()->always_capture_default();
  app.add_option("--layers", layers, "Of the reference workload's 24. The budgets shrink with them")
      ->check(CLI::Range(3, 240));
  app.add_option("--read-rate", megabytes, "Of the 7:2 drive, in MB/s")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  try {
    std::cout
        << "MODELLED DRIVE.\n\n| Reads to writes | Budget at full size, MiB | Log | Bytes read "
           "| Bytes written | s/step | Step ÷ the drive's time | Speed ratio |\n"
           "|---|---|---|---|---|---|---|---|\n";
    const double rate = megabytes * 1e6;
    spillway::bench::compare(config, layers, "7:2", {rate, rate * 2 / 7});
    spillway::bench::compare(config, layers, "1:1", {rate / 2, rate / 2});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
