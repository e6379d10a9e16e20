// spillway plan

#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <fstream>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "core/machine.h"
#include "core/sizes.h"
#include "core/status.h"
#include "engine/plan/forecast.h"
#include "io/spill_space.h"
#include "spillway/safetensors.h"

namespace spillway::cli {
namespace {

using engine::Forecast;
using engine::Workload;

constexpr std::array kTrainedRoles = {Role::kParameter, Role::kGradient, Role::kOptimizerState};

double parameters_of(const Workload& workload) {
  double elements = 0;
  for (const auto& each : workload.trained)
    elements += static_cast<double>(each.elements * each.count);
  return elements;
}

absl::StatusOr<Workload> workload_of(const PlanOptions& options) {
  constexpr uint64_t kMaxRanks = 1 << 16;
  if (options.ranks > kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrFormat("--ranks can be %d at most", kMaxRanks));
  }
  Workload workload{.micro_batches = options.micro_batches,
                    .ranks = static_cast<int>(options.ranks)};
  if (options.interleave) workload.activation_bytes = options.activations->count();
  if (options.model.empty()) {
    if (options.parameters == 0)
      return absl::InvalidArgumentError("give --params or --model; see --help");
    // With no shapes to go by, it is taken as matrices of 4096 by 4096.
    constexpr uint64_t kEach = uint64_t{1} << 24;
    const DType dtype = options.dtype.value_or(DType::kBFloat16);
    workload.trained = {{dtype, std::min(kEach, options.parameters), options.parameters / kEach},
                        {dtype, options.parameters % kEach}};
  } else {
    SPILLWAY_ASSIGN_OR_RETURN(const auto reader, SafetensorsReader::open(options.model));
    for (const StoredTensor& tensor : reader.tensors()) {
      if (!tensor.dtype.starts_with('F') && tensor.dtype != "BF16") continue;
      const DType stored = tensor.dtype == "F16"                            ? DType::kFloat16
                           : tensor.dtype == "F32" || tensor.dtype == "F64" ? DType::kFloat32
                                                                            : DType::kBFloat16;
      if (tensor.elements > 0)
        workload.trained.push_back({options.dtype.value_or(stored), tensor.elements});
    }
    if (workload.trained.empty()) {
      return absl::InvalidArgumentError("'" + options.model.string() +
                                        "' has no floating-point weights to train");
    }
  }
  const double bulk =
      parameters_of(workload) + static_cast<double>(workload.activation_bytes.value_or(0));
  if (bulk * static_cast<double>(options.micro_batches) > 1e17) {
    return absl::InvalidArgumentError("that is too many parameters and micro-batches to plan");
  }
  return workload;
}

absl::StatusOr<engine::Rates> rates_of(const Config& config, const PlanOptions& options) {
  engine::Rates rates{.cpus = available_cpus()};
  Json measured;
  if (options.measure) {
    SPILLWAY_ASSIGN_OR_RETURN(const Result result, bench(config, {}));
    measured = result.json;
  } else if (std::error_code ignored;
             !options.rates.empty() && !std::filesystem::is_directory(options.rates, ignored)) {
    measured = Json::parse(std::ifstream(options.rates), nullptr, /*allow_exceptions=*/false);
  }
  if (options.measure || !options.rates.empty()) {
    try {
      const Json& given = measured.at("rates");
      rates = {given.at("disk_bytes_per_second"),
               given.at(config.state == StateFormat::kExact ? "exact_parameters_per_second"
                                                            : "compact_parameters_per_second"),
               given.at("link_bytes_per_second"), std::max(1, given.at("cpus").get<int>())};
      if (given.contains("computing_beside_disk")) {
        rates.sharing = engine::Sharing{.computing = given.at("computing_beside_disk"),
                                        .drive = given.at("disk_beside_computing")};
      }
      rates.drive = {given.value("read_bytes_per_second", 0.0),
                     given.value("sustained_write_bytes_per_second", 0.0)};
    } catch (const Json::exception&) {
      return absl::InvalidArgumentError(
          "'" + options.rates.string() +
          "' is missing, or is not the output of spillway bench --json");
    }
  }
  rates.disk_bytes_per_second = options.disk_bytes_per_second.value_or(rates.disk_bytes_per_second);
  if (options.disk_bytes_per_second) rates.drive = {};
  if (options.written_bytes_per_second) {
    rates.drive = {
        rates.drive.known() ? rates.drive.read_bytes_per_second : rates.disk_bytes_per_second,
        *options.written_bytes_per_second};
    if (!rates.drive.known())
      return absl::InvalidArgumentError("--write-rate needs --disk-rate, --rates or --measure");
  }
  rates.parameters_per_second = options.parameters_per_second.value_or(rates.parameters_per_second);
  rates.link_bytes_per_second = options.link_bytes_per_second.value_or(rates.link_bytes_per_second);
  rates.network_bytes_per_second = options.network_bytes_per_second;
  return rates;
}

// A limit is for the whole process, of which only Spillway's share can be known here.
Bytes host_budget_of(const Config& config) {
  const uint64_t cap = config.host_limit.value_or(Bytes(available_memory_bytes())).count();
  return config.host_budget.value_or(Bytes(cap / 4 * 3));
}

struct Outlook {
  Settings settings;
  Workload workload;
  Forecast forecast;
  uint64_t free_bytes = 0;
};

// Empty if it fits.
std::string problem_of(const Outlook& outlook) {
  const auto& [settings, workload, forecast, free_bytes] = outlook;
  if (forecast.least_host_bytes > settings.host_budget_bytes) {
    return absl::StrFormat("the host budget is %s; set host_budget to %s or more",
                           to_string(*settings.config.host_budget),
                           format_at_least(settings.with_exchange(forecast.least_host_bytes)));
  }
  const std::optional<Bytes> budget = settings.config.disk_budget;
  if (forecast.spill_bytes <= budget.value_or(Bytes(free_bytes)).count()) return "";
  return absl::StrFormat(
      "spilling needs %s and %s; %s%s, or set host_budget to %s so that nothing spills",
      format_bytes(forecast.spill_bytes),
      budget ? "the disk budget is " + to_string(*budget)
             : "the spill folders have " + format_bytes(free_bytes) + " free",
      budget ? "set disk_budget to " + format_at_least(forecast.spill_bytes) + " or more"
             : "add a --dir on another drive",
      settings.config.state == StateFormat::kExact ? ", try --state compact" : "",
      format_at_least(settings.with_exchange(forecast.roomy_host_bytes)));
}

void describe_space(const Outlook& outlook, Result& result) {
  const auto& [settings, workload, forecast, free_bytes] = outlook;
  Rows rows = {{"Role", "In all", "Stays in memory", "Comes from disk"}};
  for (const Role role : kTrainedRoles) {
    const uint64_t all = forecast.bytes[role];
    const uint64_t host = forecast.host_bytes[role];
    rows.push_back(
        {to_string(role), format_bytes(all), format_bytes(host), format_bytes(all - host)});
    result.json["roles"][absl::StrReplaceAll(to_string(role), {{" ", "_"}})] = {
        {"bytes", all}, {"host_bytes", host}, {"disk_bytes", all - host}};
  }
  result.text += "\n" + table(rows) + "\n";
  if (forecast.device_bytes > 0) {
    result.text +=
        "The device keeps a copy of " + format_bytes(forecast.device_bytes) + " of the weights.\n";
  }
  const uint64_t roomy_bytes = settings.with_exchange(forecast.roomy_host_bytes);
  const uint64_t checkpoints =
      minus_or_zero(free_bytes, forecast.spill_bytes) / forecast.checkpoint_bytes;
  absl::StrAppendFormat(&result.text,
                        "Spill space: %s, of %s free. A host budget of %s needs none.\n"
                        "A checkpoint has %s. The spill drives have room for %d beside that; "
                        "saving over one takes 2.\n",
                        format_bytes(forecast.spill_bytes), format_bytes(free_bytes),
                        format_bytes(roomy_bytes), format_bytes(forecast.checkpoint_bytes),
                        checkpoints);
  if (forecast.log_length > 1) {
    absl::StrAppendFormat(&result.text,
                          "Optimizer state is rewritten once in %d steps. Its log takes %s more, "
                          "which it gives up when that is needed.\n",
                          forecast.log_length, format_bytes(forecast.log_bytes));
  }
  result.json.update({{"log_length", forecast.log_length},
                      {"log_bytes", forecast.log_bytes},
                      {"device_bytes", forecast.device_bytes},
                      {"spill_bytes", forecast.spill_bytes},
                      {"free_disk_bytes", free_bytes},
                      {"host_budget_for_no_spilling", roomy_bytes},
                      {"checkpoint_bytes", forecast.checkpoint_bytes},
                      {"room_for_checkpoints", checkpoints}});
}

void describe_step(const Outlook& outlook, const engine::Rates& rates, const PlanOptions& options,
                   Result& result) {
  const Forecast& forecast = outlook.forecast;
  const auto written = static_cast<double>(forecast.written_bytes);
  if (options.interleave) {
    result.text += forecast.group_size > 1
                       ? absl::StrFormat("The micro-batches take turns in groups of %d.\n",
                                         forecast.group_size)
                       : "Taking turns would save nothing, so the micro-batches run one by one.\n";
  }
  absl::StrAppendFormat(&result.text, "A step reads %s and writes %s.\n",
                        format_bytes(forecast.read_bytes), format_bytes(forecast.written_bytes));
  const double endurance =
      options.endurance ? static_cast<double>(options.endurance->count()) : kUsualEnduranceBytes;
  const double share = written * static_cast<double>(options.steps) / endurance;
  if (written > 0) {
    absl::StrAppendFormat(&result.text,
                          "%d steps write %.3g TB, which is %.3g%% of a rated endurance of %g TB. "
                          "That lasts for %s steps.\n",
                          options.steps, share * endurance / 1e12, 100 * share, endurance / 1e12,
                          format_count(endurance / written));
  }
  result.json.update({{"steps", options.steps},
                      {"group_size", forecast.group_size},
                      {"endurance_bytes", endurance},
                      {"endurance_share", share},
                      {"disk_read_bytes", forecast.read_bytes},
                      {"disk_written_bytes", forecast.written_bytes},
                      {"sent_bytes", forecast.network_bytes},
                      {"step_seconds", nullptr},
                      {"terabytes_written_per_day", nullptr}});
  if (forecast.network_bytes > 0) {
    absl::StrAppendFormat(&result.text, "It sends %s to other ranks, and receives as much.\n",
                          format_bytes(forecast.network_bytes));
  }
  if (forecast.spill_bytes > 0 ? rates.disk_bytes_per_second <= 0
                               : rates.parameters_per_second <= 0 && rates.pass_seconds == 0) {
    result.text += "For its time, add --measure, --rates or --disk-rate.\n";
    return;
  }
  const double seconds = engine::step_seconds(forecast, outlook.workload, rates);
  const double wear = written / 1e12 * 86400 / seconds;
  result.text += "It takes about " + format_seconds(seconds);
  result.text += rates.pass_seconds > 0
                     ? ""
                     : " without the passes (give --pass-seconds, or --tokens and --tflops)";
  absl::StrAppendFormat(&result.text, ", which is %.3g TB written a day.\n", wear);
  result.json.update({{"step_seconds", seconds},
                      {"terabytes_written_per_day", wear},
                      {"pass_seconds", rates.pass_seconds}});
}

absl::StatusOr<Result> make_plan(Config config, const PlanOptions& options) {
  if (options.endurance == Bytes(0))
    return absl::InvalidArgumentError("--endurance must be above 0");
  Outlook outlook;
  SPILLWAY_ASSIGN_OR_RETURN(outlook.workload, workload_of(options));
  const Bytes budget = host_budget_of(config);
  // Settings would refuse a budget that is too small, which here is an answer.
  config.host_limit.reset();
  const Seat seat{.ranks = outlook.workload.ranks};
  config.host_budget = std::max(budget, Bytes(Settings::least_host_budget(config, seat)));
  SPILLWAY_ASSIGN_OR_RETURN(outlook.settings, Settings::resolve(config, seat));
  outlook.settings.config.host_budget = budget;
  outlook.settings.host_budget_bytes =
      minus_or_zero(budget.count(), outlook.settings.exchange_bytes);
  SPILLWAY_ASSIGN_OR_RETURN(const auto disk,
                            io::SpillSpace::open(config.spill_dirs, io::kAlignment, 0));
  outlook.free_bytes = disk->free_bytes();
  SPILLWAY_ASSIGN_OR_RETURN(engine::Rates rates, rates_of(config, options));
  const double operations = 6 * parameters_of(outlook.workload) * options.tokens;
  rates.pass_seconds =
      options.pass_seconds.value_or(operations > 0 ? operations / (options.teraflops * 1e12) : 0);
  const Forecast& forecast = outlook.forecast =
      engine::forecast(outlook.settings, outlook.workload, rates, outlook.free_bytes);

  const std::string problem = problem_of(outlook);
  Result result{.passed = problem.empty()};
  result.text =
      absl::StrFormat("%s parameters %s a host budget of %s%s%s.\n",
                      format_count(static_cast<double>(forecast.parameters)),
                      result.passed ? "fit under" : "do not fit under", to_string(budget),
                      seat.ranks > 1 ? absl::StrFormat(" on each of %d ranks", seat.ranks) : "",
                      result.passed ? "" : ": " + problem);
  result.json = {{"fits", result.passed},
                 {"problem", problem},
                 {"parameters", forecast.parameters},
                 {"ranks", seat.ranks},
                 {"host_budget", budget.count()}};
  if (seat.ranks > 1) result.text += "All that follows is for one rank.\n";
  describe_space(outlook, result);
  describe_step(outlook, rates, options, result);

  std::vector<std::string> notes = {
      options.interleave
          ? "The memory and spill space of activations are not counted. Offload::plan measures "
            "them."
          : "Activations are not counted. Offload::plan measures them in a dry run."};
  if (seat.ranks > 1 && rates.network_bytes_per_second == 0) {
    notes.emplace_back("The network's time is not counted. Give --network-rate.");
  }
  if (budget.count() > total_memory_bytes()) {
    notes.push_back("This machine has only " + format_bytes(total_memory_bytes()) + " of memory.");
  }
  if (forecast.spill_bytes > outlook.free_bytes && result.passed) {
    notes.emplace_back("The disk budget is more than these spill folders have free.");
  }
  for (const std::string& note : notes) result.text += note + "\n";
  result.json["notes"] = notes;
  return result;
}

}  // namespace

// Exit status 1 is kept for a model that does not fit.
absl::StatusOr<Result> plan(const Config& config, const PlanOptions& options) {
  absl::StatusOr<Result> result = make_plan(config, options);
  if (result.ok() || absl::IsCancelled(result.status())) return result;
  return absl::InvalidArgumentError(result.status().message());
}

}  // namespace spillway::cli
