// spillway bench

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <cmath>
#include <iostream>

#include "cli/commands.h"
#include "cli/measure.h"
#include "core/machine.h"
#include "core/sizes.h"
#include "core/status.h"
#include "io/spill_file.h"
#include "spillway/store.h"

namespace spillway::cli {
namespace {

constexpr double kSustainSeconds = 30;

class Findings {
 public:
  void add(const std::string& what, const Speed& speed, const std::string& piece,
           bool of_parameters = false) {
    rows_.push_back({what,
                     of_parameters ? format_count(speed.per_second) + " parameters/s"
                                   : format_rate(speed.per_second),
                     format_seconds(speed.median_seconds), format_seconds(speed.slowest_seconds),
                     piece});
    json_.push_back(
        {{"name", what},
         {of_parameters ? "parameters_per_second" : "bytes_per_second", speed.per_second},
         {"median_latency_seconds", speed.median_seconds},
         {"slowest_latency_seconds", speed.slowest_seconds},
         {"latency_of", piece}});
  }
  void add(const std::string& drive, const DiskSpeeds& speeds) {
    const std::string piece = "a chunk of " + format_bytes(speeds.chunk_bytes);
    add("disk read" + drive, speeds.read, piece);
    add("disk write" + drive, speeds.write, piece);
    add("disk read and write" + drive, speeds.both, piece);
  }
  Result result() const { return {table(rows_), {{"measurements", json_}}}; }

 private:
  Rows rows_ = {{"What", "Throughput", "Latency", "Slowest", "Of"}};
  Json json_ = Json::array();
};

// Of an update of bf16 parameters of which nothing stays in memory. Each goes up twice.
void name_bottleneck(const Config& config, StateFormat format, const tier::DriveRates& drive,
                     double adam_rate, const std::optional<LinkSpeeds>& link, Result& result) {
  const auto [load, length] = usual_log(config, format, drive, adam_rate);
  const auto [read, written] = load.traffic(length);
  const bool exact = format == StateFormat::kExact;
  struct Stage {
    const char* name;
    double parameters_per_second;
    const char* remedy;
  };
  std::vector<Stage> stages = {
      {"disk", 1 / drive.seconds_for(read, written),
       exact ? "add drives or host memory, or use compact state" : "add drives or host memory"},
      {"Adam", adam_rate / engine::LogLoad::passes(length), "give it more cores"}};
  if (link) stages.push_back({"link", link->up.per_second / 4, "raise device_budget"});
  const auto [name, rate, remedy] = std::ranges::min(stages, {}, &Stage::parameters_per_second);
  const char* const state = exact ? "exact" : "compact";
  absl::StrAppendFormat(
      &result.text,
      "Bottleneck with %s state and a log of %d: %s, at %s bf16 parameters a second; %s.\n", state,
      length, name, format_count(rate), remedy);
  result.json["bottleneck"][state] = {
      {"name", name}, {"parameters_per_second", rate}, {"log_length", length}};
}

}  // namespace

absl::StatusOr<Result> bench(const Config& config, const BenchOptions& options) {
  const Bytes size = options.size;
  if (size < kLeastSize)
    return absl::InvalidArgumentError("set --size to " + to_string(kLeastSize) + " or more");
  std::vector<std::filesystem::path> dirs = config.spill_dirs;
  if (dirs.empty()) dirs.push_back(io::default_spill_folder());
  SPILLWAY_RETURN_IF_ERROR(
      Store::create({.host_budget = Bytes::mib(1), .spill_dirs = dirs}).status());
  const size_t runs = dirs.size() == 1 ? 1 : dirs.size() + 1;
  const Bytes sustain = std::max(size, options.sustain.value_or(usual_sustained_size(size)));
  const uint64_t written_bytes = runs * most_bytes_written(size) + sustain.count();
  catch_interrupts();
  std::cerr << "Writing up to " << format_bytes(written_bytes) << " to "
            << absl::StrJoin(std::vector<std::string>(dirs.begin(), dirs.end()), " and ")
            << ", in nameless files that go when this ends.\n";

  Findings findings;
  Progress progress(static_cast<double>(runs) + 5);
  for (size_t i = 0; i + 1 < runs; ++i) {
    Config alone = config;
    alone.spill_dirs = {dirs[i]};
    progress.set_label(dirs[i]);
    SPILLWAY_ASSIGN_OR_RETURN(const DiskSpeeds speeds, measure_disk(alone, size, progress));
    findings.add(", " + dirs[i].string(), speeds);
  }
  progress.set_label("disk");
  SPILLWAY_ASSIGN_OR_RETURN(const DiskSpeeds disk, measure_disk(config, size, progress));
  findings.add(runs > 1 ? ", all folders" : "", disk);
  progress.set_label("sustained writes");
  SPILLWAY_ASSIGN_OR_RETURN(const WriteSpeeds writes,
                            measure_writes(config, size, sustain,
                                           options.sustain ? HUGE_VAL : kSustainSeconds, progress));
  progress.set_label("memory and Adam");
  SPILLWAY_ASSIGN_OR_RETURN(const Speed memory, measure_memory(config, size, progress));
  findings.add("host memory, one thread", memory, "a lease");
  SPILLWAY_ASSIGN_OR_RETURN(const Speed exact,
                            measure_adam(config, StateFormat::kExact, size, progress));
  SPILLWAY_ASSIGN_OR_RETURN(const Speed compact,
                            measure_adam(config, StateFormat::kCompact, size, progress));
  findings.add("Adam, exact", exact, "a step of 1024 parameters", /*of_parameters=*/true);
  findings.add("Adam, compact", compact, "a step of 1024 parameters", /*of_parameters=*/true);
  progress.set_label("GPU");
  SPILLWAY_ASSIGN_OR_RETURN(const std::optional<LinkSpeeds> link,
                            measure_link(config, size, progress));
  if (link) {
    findings.add("host to device", link->up, "4 KiB");
    findings.add("device to host", link->down, "4 KiB");
  }

  Result result = findings.result();
  result.text +=
      link ? "\nThe device is " + link->device + ".\n" : "\nThere is no GPU to measure.\n";
  absl::StrAppendFormat(
      &result.text,
      "Side by side, the CPUs compute at %.0f%% of their speed, and the disk runs at %.0f%%.\n",
      100 * disk.sharing.computing, 100 * disk.sharing.drive);
  describe(writes, result);
  // The test of sustained writes copies its data, which a run does not.
  const tier::DriveRates drive{disk.read.per_second, writes.cache_bytes > 0
                                                         ? writes.sustained_per_second
                                                         : disk.write.per_second};
  result.json["most_bytes_written"] = written_bytes;
  result.json["rates"] = {{"disk_bytes_per_second", disk.both.per_second},
                          {"exact_parameters_per_second", exact.per_second},
                          {"compact_parameters_per_second", compact.per_second},
                          {"link_bytes_per_second", link ? link->up.per_second : 0},
                          {"cpus", available_cpus()},
                          {"computing_beside_disk", disk.sharing.computing},
                          {"disk_beside_computing", disk.sharing.drive},
                          {"read_bytes_per_second", drive.read_bytes_per_second},
                          {"sustained_write_bytes_per_second", drive.written_bytes_per_second}};
  name_bottleneck(config, StateFormat::kExact, drive, exact.per_second, link, result);
  name_bottleneck(config, StateFormat::kCompact, drive, compact.per_second, link, result);
  return result;
}

}  // namespace spillway::cli
