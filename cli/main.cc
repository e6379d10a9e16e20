// The `spillway` command: its arguments, its output and its exit status.

#include <CLI/CLI.hpp>
#include <cmath>
#include <iostream>

#include "cli/commands.h"
#include "cli/terminal.h"
#include "core/config/size_text.h"
#include "core/status.h"
#include "engine/config/setting_table.h"
#include "spillway/config_file.h"

namespace spillway::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongCall = 2;
constexpr int kInterrupted = 130;

template <typename T>
using Parser = absl::StatusOr<T> (*)(const std::string&);

absl::StatusOr<double> parse_count(const std::string& text) {
  const std::optional<Quantity> given = parse_quantity(text);
  for (const auto& [unit, factor] : std::initializer_list<std::pair<const char*, double>>{
           {"", 1}, {"k", 1e3}, {"m", 1e6}, {"b", 1e9}, {"g", 1e9}, {"t", 1e12}}) {
    if (!given || given->unit != unit) continue;
    const double count = std::round(given->number * factor);
    if (count >= 1 && count <= 1e15 && (factor > 1 || count == given->number)) return count;
  }
  return absl::InvalidArgumentError("'" + text +
                                    "' is not a count from 1 to 1e15, such as 7B or 350M");
}

absl::StatusOr<double> parse_positive(const std::string& text) {
  const std::optional<Quantity> given = parse_quantity(text);
  if (given && given->unit.empty() && given->number > 0) return given->number;
  return absl::InvalidArgumentError("'" + text + "' is not a number above 0");
}

absl::StatusOr<double> parse_seconds(const std::string& text) {
  return parse_positive(text.ends_with('s') ? text.substr(0, text.size() - 1) : text);
}

absl::StatusOr<double> parse_rate(const std::string& text) {
  SPILLWAY_ASSIGN_OR_RETURN(const Bytes bytes, parse_bytes(text.substr(0, text.rfind("/s"))));
  if (bytes >= Bytes::kib(1)) return static_cast<double>(bytes.count());
  return absl::InvalidArgumentError("'" + text + "' is not a rate such as 3GB/s");
}

absl::StatusOr<DType> parse_dtype(const std::string& text) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    if (text == to_string(dtype)) return dtype;
  }
  return absl::InvalidArgumentError("'" + text + "' is not one of bf16, fp16, fp32");
}

template <typename Target, typename T>
CLI::Option* add_parsed(CLI::App& command, const std::string& flag, Target& target, Parser<T> parse,
                        const char* type, const std::string& help) {
  const auto take = [&target, parse, flag](const std::string& text) {
    const absl::StatusOr<T> value = parse(text);
    if (!value.ok()) throw CLI::ValidationError(flag, std::string(value.status().message()));
    target = static_cast<Target>(*value);
  };
  return command.add_option_function<std::string>(flag, take, help)->type_name(type);
}

CLI::Option* add_path(CLI::App& command, const std::string& flag, std::filesystem::path& target,
                      const std::string& help) {
  const auto take = [&target](const std::string& text) { target = text; };
  return command.add_option_function<std::string>(flag, take, help)->type_name("PATH");
}

// Flags override the environment, which overrides --config.
class ConfigFlags {
 public:
  void add_to(CLI::App& command) {
    command.add_option("--dir", dirs_, "A spill folder. Repeat it for several drives")
        ->type_name("FOLDER");
    add_path(command, "--config", file_, "A JSON file of settings");
    for (const auto& [flag, setting, help] : std::initializer_list<std::array<const char*, 3>>{
             {"--host-budget", "host_budget", "Host memory for tensors: 16GiB, 80%"},
             {"--device-budget", "device_budget", "GPU memory for tensors"},
             {"--disk-budget", "disk_budget", "Spill space"},
             {"--state", "state", "exact or compact"}}) {
      const auto take = [this, start = setting + std::string("=")](const std::string& value) {
        assignments_.push_back(start + value);
      };
      command.add_option_function<std::string>(flag, take, help)->type_name("VALUE");
    }
    const auto take = [this](const std::vector<std::string>& given) {
      assignments_.insert(assignments_.end(), given.begin(), given.end());
    };
    command.add_option_function<std::vector<std::string>>("--set", take, "Any other setting")
        ->type_name("NAME=VALUE");
  }

  absl::StatusOr<Config> resolve() const {
    absl::StatusOr<Config> config = gather();
    if (!config.ok()) return absl::InvalidArgumentError(config.status().message());
    // The stores that a command makes have the settings that it gives them.
    unsetenv("SPILLWAY_CONFIG");
    for (const Setting& setting : all_settings()) unsetenv(setting.variable().c_str());
    config->trace.clear();
    return config;
  }

 private:
  absl::StatusOr<Config> gather() const {
    SPILLWAY_ASSIGN_OR_RETURN(Config config, file_.empty() ? Config() : load_config(file_));
    SPILLWAY_ASSIGN_OR_RETURN(config, with_environment(config));
    if (!dirs_.empty()) config.spill_dirs.assign(dirs_.begin(), dirs_.end());
    for (const std::string& assignment : assignments_) {
      const size_t sign = assignment.find('=');
      if (sign == std::string::npos) {
        return absl::InvalidArgumentError("--set takes NAME=VALUE, not '" + assignment + "'");
      }
      SPILLWAY_RETURN_IF_ERROR(
          set_setting(config, assignment.substr(0, sign), assignment.substr(sign + 1)));
    }
    return config;
  }

  std::vector<std::string> dirs_;
  std::filesystem::path file_;
  std::vector<std::string> assignments_;
};

class Program {
 public:
  Program() {
    app_.set_version_flag("--version", "spillway " SPILLWAY_VERSION);
    app_.footer(
        "Example:\n  spillway doctor --dir /mnt/nvme\n\n"
        "Exit status: 0 for success, 1 for a failure, 2 for a wrong call, 130 if interrupted.");
    app_.require_subcommand(0, 1);
    app_.add_flag("--json", json_, "Print JSON");
    add_doctor();
    add_bench();
    add_tune();
    add_plan();
    add_checkpoint();
    add_report();
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app_.exit(error);
      json_ = std::find(argv, argv + argc, std::string("--json")) != argv + argc;
      return fail(error.what() + std::string("; see --help"), kWrongCall);
    }
    if (!chosen_) {
      std::cerr << app_.help();
      return kWrongCall;
    }
    const absl::StatusOr<Result> result = chosen_();
    if (!result.ok()) {
      const absl::Status& status = result.status();
      const bool wrong = absl::IsInvalidArgument(status) || absl::IsNotFound(status);
      return fail(std::string(status.message()), absl::IsCancelled(status) ? kInterrupted
                                                 : wrong                   ? kWrongCall
                                                                           : kFailed);
    }
    std::cout << (json_ ? text_of(result->json) : result->text) << std::flush;
    return result->passed && std::cout ? 0 : kFailed;
  }

 private:
  using Action = std::function<absl::StatusOr<Result>()>;

  static std::string text_of(const Json& json) {
    return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  }

  int fail(const std::string& message, int status) const {
    std::cerr << "spillway: " << message << '\n';
    if (json_) std::cout << text_of({{"error", message}});
    return status;
  }

  CLI::App& add_command(CLI::App& parent, const char* name, const char* what, const char* example,
                        const Action& action) {
    CLI::App& command = *parent.add_subcommand(name, what);
    command.footer(std::string("Example:\n  spillway ") + example);
    command.add_flag("--json", json_, "Print JSON");
    command.callback([this, action] { chosen_ = action; });
    return command;
  }

  template <typename Options>
  CLI::App& add_with_config(const char* name, const char* what, const char* example,
                            absl::StatusOr<Result> (*work)(const Config&, const Options&),
                            const Options& options) {
    CLI::App& command = add_command(app_, name, what, example, [this, work, &options] {
      const absl::StatusOr<Config> config = config_.resolve();
      return config.ok() ? work(*config, options) : config.status();
    });
    config_.add_to(command);
    return command;
  }

  void add_doctor() {
    CLI::App& command =
        add_with_config("doctor", "Check this machine, and say how to mend what is amiss",
                        "doctor --dir /mnt/nvme", doctor, root_);
    add_path(command, "--root", root_, "Where proc/ and sys/ are")->group("");
  }

  void add_bench() {
    CLI::App& command =
        add_with_config("bench", "Measure each tier and link, and name the bottleneck",
                        "bench --dir /mnt/nvme0 --dir /mnt/nvme1", bench, bench_);
    add_parsed(command, "--sustain", bench_.sustain, parse_bytes, "SIZE",
               "The most to write in search of the sustained rate. Default: 128 times --size, or "
               "for 30 s");
    add_parsed(command, "--size", bench_.size, parse_bytes, "SIZE",
               "Of the data on disk. Default: 2GiB");
  }

  void add_tune() {
    CLI::App& command =
        add_with_config("tune", "Search for the fastest I/O settings, and write a config",
                        "tune --dir /mnt/nvme -o config.json", tune, tune_);
    add_path(command, "-o,--output", tune_.output, "The config. An older one is kept as PATH.bak")
        ->required();
    add_parsed(command, "--seconds", tune_.seconds, parse_seconds, "SECONDS",
               "About how long. Default: 60");
    add_parsed(command, "--size", tune_.size, parse_bytes, "SIZE",
               "Of a trial's state. Default: 1.5GiB");
  }

  void add_plan() {
    CLI::App& command = add_with_config(
        "plan",
        "Say whether a model fits, and what it costs. Exit status 1 means that it does not fit",
        "plan --params 7B --host-budget 16GiB --dir /mnt/nvme --measure --tokens 4096 --tflops 150",
        plan, plan_);
    const auto add = [&](const char* flag, auto& target, Parser<double> parse, const char* type,
                         const char* help) {
      return add_parsed(command, flag, target, parse, type, help);
    };
    add("--params", plan_.parameters, parse_count, "COUNT", "Trained parameters: 7B, 350M")
        ->excludes(add_path(command, "--model", plan_.model,
                            "Or safetensors weights. Only headers are read"));
    add_parsed(command, "--dtype", plan_.dtype, parse_dtype, "DTYPE",
               "Of the weights. Default: the file's, or bf16");
    add("--accumulate", plan_.micro_batches, parse_count, "COUNT", "Micro-batches in a step");
    CLI::Option* const interleave = command.add_flag("--interleave", plan_.interleave,
                                                     "They take turns, as in Offload::interleave");
    CLI::Option* const activations =
        add_parsed(command, "--activations", plan_.activations, parse_bytes, "SIZE",
                   "What each of those saves for backward");
    interleave->needs(activations);
    activations->needs(interleave);
    add("--ranks", plan_.ranks, parse_count, "COUNT",
        "That share the model. Budgets, folders, rates and tokens are then those of one");
    command.add_flag("--measure", plan_.measure, "Measure the rates, as bench does")
        ->excludes(add_path(command, "--rates", plan_.rates,
                            "Or take them from the output of bench --json"));
    add("--disk-rate", plan_.disk_bytes_per_second, parse_rate, "RATE",
        "Reads and writes together: 3GB/s");
    add("--write-rate", plan_.written_bytes_per_second, parse_rate, "RATE",
        "What the drives sustain in writes, if that is less: 2GB/s");
    add("--steps", plan_.steps, parse_count, "COUNT", "In the run, for its wear. Default: 1000");
    add_parsed(command, "--endurance", plan_.endurance, parse_bytes, "SIZE",
               "The writes that the drives are rated for, together. Default: 600TB");
    add("--adam-rate", plan_.parameters_per_second, parse_count, "COUNT",
        "Parameters a second: 1.5B");
    add("--link-rate", plan_.link_bytes_per_second, parse_rate, "RATE", "To the GPU: 25GB/s");
    add("--network-rate", plan_.network_bytes_per_second, parse_rate, "RATE",
        "Between a rank and the others, each way: 12GB/s");
    CLI::Option* const tokens =
        add("--tokens", plan_.tokens, parse_count, "COUNT", "In a micro-batch");
    CLI::Option* const speed = add("--tflops", plan_.teraflops, parse_positive, "NUMBER",
                                   "That your model reaches, at 6 for each parameter and token");
    tokens->needs(speed);
    speed->needs(tokens);
    add("--pass-seconds", plan_.pass_seconds, parse_seconds, "SECONDS",
        "Or the time of a micro-batch's forward and backward passes")
        ->excludes(tokens);
  }

  void add_checkpoint() {
    CLI::App& group = *app_.add_subcommand("checkpoint", "Inspect, verify or export a checkpoint");
    group.footer("Example:\n  spillway checkpoint verify run/step-100");
    const auto add = [&](const char* name, const char* what, const char* example,
                         const Action& action) {
      CLI::App& command = add_command(group, name, what, example, action);
      add_path(command, "checkpoint", input_, "Its folder")->required();
      return &command;
    };
    add("inspect", "List its parts, from the headers alone",
        "checkpoint inspect run/step-100 --tensors",
        [this] { return inspect_checkpoint(input_, lists_tensors_); })
        ->add_flag("--tensors", lists_tensors_, "List every tensor");
    add("verify", "Check every byte. Exit status 1 means damage", "checkpoint verify run/step-100",
        [this] { return verify_checkpoint(input_); });
    CLI::App& command = *add("export", "Write its weights as safetensors",
                             "checkpoint export run/step-100 -o weights/ --dtype fp32",
                             [this] { return export_checkpoint(input_, export_); });
    add_path(command, "-o,--output", export_.output, "A folder, or a .safetensors file")
        ->required();
    command.add_option("--part", export_.part, "Default: model")->type_name("NAME");
    add_parsed(command, "--dtype", export_.dtype, parse_dtype, "DTYPE",
               "fp32 gives the masters. Default: as saved");
    add_parsed(command, "--shard-size", export_.shard_size, parse_bytes, "SIZE", "Default: 4GiB");
  }

  void add_report() {
    CLI::App& command =
        add_command(app_, "report", "Turn a trace into a page that shows where a run waits",
                    "report trace.json -o report.html", [this] { return report(input_, page_); });
    add_path(command, "trace", input_, "From a run with SPILLWAY_TRACE=trace.json")->required();
    add_path(command, "-o,--output", page_, "Default: report.html");
  }

  CLI::App app_{"Measures, tunes and explains Spillway's tiers.", "spillway"};
  Action chosen_;
  bool json_ = false;
  ConfigFlags config_;
  std::filesystem::path root_ = "/";
  BenchOptions bench_;
  TuneOptions tune_;
  PlanOptions plan_;
  std::filesystem::path input_;
  bool lists_tensors_ = false;
  ExportOptions export_;
  std::filesystem::path page_ = "report.html";
};

}  // namespace
}  // namespace spillway::cli

int main(int argc, char** argv) { return spillway::cli::Program().run(argc, argv); }
