// spillway tune

#include <absl/strings/str_format.h>

#include <algorithm>
#include <iostream>

#include "cli/commands.h"
#include "cli/measure.h"
#include "core/config/settings.h"
#include "core/machine.h"
#include "core/sizes.h"
#include "core/status.h"
#include "io/spill_file.h"
#include "spillway/config_file.h"

namespace spillway::cli {
namespace {

constexpr int kFinalRounds = 3;
constexpr int kTrialLogLength = 4;
// A smaller gain may be only noise.
constexpr double kWorthwhileRatio = 1.03;

using Change = std::function<void(Config&)>;

// The other values of each setting, the likeliest first.
std::array<std::vector<Change>, 3> changes_from(const Settings& start, Bytes trial_budget) {
  std::array<std::vector<Change>, 3> changes;
  for (const uint64_t bytes : {start.chunk_bytes / 4, start.chunk_bytes / 2, start.chunk_bytes * 2,
                               start.chunk_bytes / 16}) {
    if (bytes < Bytes::kib(4).count() || bytes > trial_budget.count() / 64) continue;
    changes[0].emplace_back([bytes](Config& config) { config.chunk_size = Bytes(bytes); });
  }
  for (const int depth : {start.queue_depth * 2, start.queue_depth / 2, start.queue_depth * 4,
                          start.queue_depth / 4}) {
    if (depth < 1 || depth > 1024) continue;
    changes[1].emplace_back([depth](Config& config) { config.queue_depth = depth; });
  }
  const int cpus = std::min(available_cpus(), 64);
  for (int threads = cpus; threads >= 1 && threads * 8 >= cpus; threads /= 2) {
    changes[2].emplace_back([threads](Config& config) { config.threads = threads; });
  }
  return changes;
}

class Search {
 public:
  Search(const TuneOptions& options, Bytes budget) : options_(options), budget_(budget) {}

  // One setting at a time, for as long as that leaves time for the final rounds.
  absl::StatusOr<Config> explore(const Config& start,
                                 const std::array<std::vector<Change>, 3>& changes) {
    Config best = start;
    SPILLWAY_ASSIGN_OR_RETURN(double best_rate, run_trial(start));
    for (size_t setting = 0; setting < changes.size(); ++setting) {
      const double deadline = (options_.seconds - 2 * kFinalRounds * trial_seconds()) *
                              static_cast<double>(setting + 1) /
                              static_cast<double>(changes.size());
      const Config base = best;
      for (const Change& change : changes[setting]) {
        Config candidate = base;
        change(candidate);
        SPILLWAY_ASSIGN_OR_RETURN(const double rate, run_trial(candidate));
        if (rate > best_rate * kWorthwhileRatio) best = candidate, best_rate = rate;
        if (running_.seconds() + trial_seconds() > deadline) break;
      }
    }
    return best;
  }

  // The best of many noisy trials looks better than it is, so the two take turns once more.
  absl::StatusOr<double> ratio_of(const Config& best, const Config& start) {
    std::array<double, kFinalRounds> ratios{};
    for (double& ratio : ratios) {
      SPILLWAY_ASSIGN_OR_RETURN(const double start_rate, run_trial(start));
      SPILLWAY_ASSIGN_OR_RETURN(const double best_rate, run_trial(best));
      ratio = best_rate / start_rate;
    }
    std::ranges::sort(ratios);
    return ratios[kFinalRounds / 2];
  }

  Result result() const { return {table(rows_), {{"trials", trials_}}}; }

 private:
  double trial_seconds() const { return running_.seconds() / static_cast<double>(trials_.size()); }

  absl::StatusOr<double> run_trial(Config config) {
    config.host_budget = budget_;
    // A trial is too short for the store to learn the drive's rates.
    config.log_length = config.log_length.value_or(kTrialLogLength);
    const std::string threads = config.threads ? std::to_string(*config.threads) : "auto";
    progress_.set_label(absl::StrFormat("%s, depth %d, threads %s", to_string(*config.chunk_size),
                                        *config.queue_depth, threads));
    SPILLWAY_RETURN_IF_ERROR(progress_.advance(0));
    const Stopwatch trial;
    SPILLWAY_ASSIGN_OR_RETURN(const double rate, measure_update(config, options_.size));
    rows_.push_back({to_string(*config.chunk_size), std::to_string(*config.queue_depth), threads,
                     format_count(rate)});
    trials_.push_back({{"chunk_size", config.chunk_size->count()},
                       {"queue_depth", *config.queue_depth},
                       {"threads", config.threads ? Json(*config.threads) : Json()},
                       {"parameters_per_second", rate}});
    SPILLWAY_RETURN_IF_ERROR(progress_.advance(trial.seconds()));
    return rate;
  }

  const TuneOptions& options_;
  const Bytes budget_;
  const Stopwatch running_;
  Progress progress_{options_.seconds};
  Rows rows_ = {{"chunk_size", "queue_depth", "threads", "Parameters updated a second"}};
  Json trials_ = Json::array();
};

absl::Status write_config(const std::filesystem::path& path, const std::string& text) {
  std::error_code error;
  if (std::filesystem::is_regular_file(path, error)) {
    std::filesystem::copy_file(path, path.string() + ".bak",
                               std::filesystem::copy_options::overwrite_existing, error);
    if (error)
      return absl::ErrnoToStatus(error.value(), "cannot keep '" + path.string() + "' as a .bak");
  }
  return write_file(path, text);
}

}  // namespace

absl::StatusOr<Result> tune(const Config& config, const TuneOptions& options) {
  if (options.size < kLeastSize)
    return absl::InvalidArgumentError("set --size to " + to_string(kLeastSize) + " or more");
  SPILLWAY_RETURN_IF_ERROR(check_writable(options.output));
  Config start = config;
  if (start.spill_dirs.empty()) start.spill_dirs = {io::default_spill_folder()};
  for (std::filesystem::path& dir : start.spill_dirs)
    dir = std::filesystem::absolute(dir).lexically_normal();
  const Bytes budget(budget_for(config, options.size));
  SPILLWAY_ASSIGN_OR_RETURN(Settings settings, Settings::resolve(start));
  if (!config.chunk_size)
    settings.chunk_bytes =
        std::clamp<uint64_t>(std::bit_floor(budget.count() / 64), 4096, settings.chunk_bytes);
  start.chunk_size = Bytes(settings.chunk_bytes);
  start.queue_depth = settings.queue_depth;
  catch_interrupts();
  std::cerr << absl::StreamFormat(
      "Searching for about %g s. Each trial writes up to %s, in nameless files that go when it "
      "ends.\nBefore that, it writes for up to %.3g s, to fill the drives' write cache.\n",
      options.seconds, format_bytes(3 * options.size.count()), options.seconds / 2);

  // The trials then see the drives as a long run does.
  WriteSpeeds writes;
  {
    Progress progress(1);
    progress.set_label("sustained writes");
    SPILLWAY_ASSIGN_OR_RETURN(
        writes, measure_writes(start, options.size, usual_sustained_size(options.size),
                               options.seconds / 2, progress));
  }

  Search search(options, budget);
  SPILLWAY_ASSIGN_OR_RETURN(Config best, search.explore(start, changes_from(settings, budget)));
  double ratio = 1;
  if (to_json(best) != to_json(start)) {
    SPILLWAY_ASSIGN_OR_RETURN(ratio, search.ratio_of(best, start));
  }
  const bool gains = ratio > kWorthwhileRatio;
  const std::string text = to_json(gains ? best : start);
  SPILLWAY_RETURN_IF_ERROR(write_config(options.output, text));

  Result result = search.result();
  result.text += "\n";
  describe(writes, result);
  result.text +=
      gains ? absl::StrFormat(
                  "\nIn turns with the first settings, these were %.2f times as fast:\n", ratio)
            : "\nNo other settings were clearly faster than the first:\n";
  absl::StrAppendFormat(&result.text, "%sTo use them: export SPILLWAY_CONFIG=%s\n", text,
                        std::filesystem::absolute(options.output).string());
  result.json["config"] = Json::parse(text);
  result.json["speed_ratio"] = gains ? ratio : 1;
  return result;
}

}  // namespace spillway::cli
