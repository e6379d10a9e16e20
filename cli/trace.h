// A trace that has been read back, and what it says about a run.
#pragma once

#include <map>
#include <vector>

#include "cli/commands.h"

namespace spillway::cli {

// Times are in seconds from the store's start.
struct Trace {
  struct Span {
    double begin = 0;
    double end = 0;
    std::string subject;
  };
  struct Sample {
    double time = 0;
    std::array<double, kRoles.size() + 1> bytes{};  // of each role, and then the budget
  };

  static absl::StatusOr<Trace> read(const std::filesystem::path& path);

  std::map<std::string, std::vector<Span>> spans;      // by activity, in order of their beginnings
  std::map<std::string, std::vector<Sample>> samples;  // by tier
  double begin = 0;
  double end = 0;
  uint64_t dropped_events = 0;
  uint64_t prefetch_depth_bytes = 0;
  uint64_t log_length = 1;
  double ahead_share = 0;  // of the updated elements
  uint64_t guessed_steps = 0;
  uint64_t wrong_guesses = 0;
  bool compact = false;
};

// The keys are those that docs/command.md lists for `report --json`.
Json summarize(const Trace& trace);

}  // namespace spillway::cli
