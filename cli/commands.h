// The subcommands, apart from how their arguments are spelt.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "spillway/config.h"

namespace spillway::cli {

using Json = nlohmann::ordered_json;

// The same findings for people and for programs.
struct Result {
  std::string text;
  Json json = Json::object();
  bool passed = true;
};

// Errors of the kinds kInvalidArgument and kNotFound mean a wrong call.

struct BenchOptions {
  Bytes size = Bytes::gib(2);
  std::optional<Bytes> sustain;
};
absl::StatusOr<Result> bench(const Config& config, const BenchOptions& options);

struct TuneOptions {
  std::filesystem::path output;
  double seconds = 60;
  Bytes size = Bytes::mib(1536);
};
absl::StatusOr<Result> tune(const Config& config, const TuneOptions& options);

struct PlanOptions {
  uint64_t parameters = 0;
  std::filesystem::path model;
  std::optional<DType> dtype;
  uint64_t micro_batches = 1;
  bool interleave = false;
  std::optional<Bytes> activations;
  uint64_t ranks = 1;
  // The rates: measured now, from a file of `bench --json`, or given one by one.
  bool measure = false;
  std::filesystem::path rates;
  std::optional<double> disk_bytes_per_second;
  std::optional<double> written_bytes_per_second;
  std::optional<double> parameters_per_second;
  std::optional<double> link_bytes_per_second;
  double network_bytes_per_second = 0;
  // The passes of one micro-batch: their time, or their tokens and the processor's speed.
  std::optional<double> pass_seconds;
  double tokens = 0;
  double teraflops = 0;
  // For the drive's wear.
  uint64_t steps = 1000;
  std::optional<Bytes> endurance;
};
absl::StatusOr<Result> plan(const Config& config, const PlanOptions& options);

// It reads proc/ and sys/ under `root`.
absl::StatusOr<Result> doctor(const Config& config, const std::filesystem::path& root);

absl::StatusOr<Result> inspect_checkpoint(const std::filesystem::path& path, bool lists_tensors);
absl::StatusOr<Result> verify_checkpoint(const std::filesystem::path& path);

struct ExportOptions {
  std::filesystem::path output;
  std::string part = "model";
  std::optional<DType> dtype;
  Bytes shard_size = Bytes::gib(4);
};
absl::StatusOr<Result> export_checkpoint(const std::filesystem::path& path,
                                         const ExportOptions& options);

absl::StatusOr<Result> report(const std::filesystem::path& trace,
                              const std::filesystem::path& output);

}  // namespace spillway::cli
