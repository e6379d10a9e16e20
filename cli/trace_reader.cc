#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>

#include "cli/trace.h"

namespace spillway::cli {
namespace {

constexpr uint64_t kLargestTraceBytes = Bytes::mib(256).count();

void take_events(const Json& events, Trace& trace) {
  double first_begin = HUGE_VAL;
  double first_end = HUGE_VAL;
  for (const Json& event : events) {
    const std::string phase = event.at("ph");
    if (phase != "X" && phase != "C") continue;
    const double begin = event.at("ts").get<double>() / 1e6;
    const double end = begin + std::max(0.0, event.value("dur", 0.0)) / 1e6;
    first_begin = std::min(first_begin, begin);
    first_end = std::min(first_end, end);
    trace.end = std::max(trace.end, end);
    if (phase == "X") {
      trace.spans[event.at("cat")].push_back({begin, end, event.at("name")});
      continue;
    }
    Trace::Sample& sample = trace.samples[event.at("name")].emplace_back(Trace::Sample{begin});
    for (size_t i = 0; i < kRoles.size(); ++i)
      sample.bytes[i] = event.at("args").at(to_string(kRoles[i]));
    sample.bytes.back() = event.at("args").at("budget");
  }
  // Events are dropped in the order in which they ended, so the time before that is incomplete.
  trace.begin = trace.dropped_events > 0 ? first_end : first_begin;
  for (auto& [activity, spans] : trace.spans)
    std::ranges::stable_sort(spans, {}, &Trace::Span::begin);
}

}  // namespace

absl::StatusOr<Trace> Trace::read(const std::filesystem::path& path) {
  const auto refuse = [&](const std::string& why) {
    return absl::InvalidArgumentError("cannot read the trace '" + path.string() + "': " + why);
  };
  std::error_code error;
  const uint64_t bytes = std::filesystem::file_size(path, error);
  std::ifstream file(path);
  if (!error && !file) error.assign(errno, std::generic_category());
  if (error) return refuse(error.message());
  const std::string foreign =
      "it is not Spillway's; run the trainer with SPILLWAY_TRACE=trace.json";
  if (bytes > kLargestTraceBytes) return refuse(foreign);
  const Json document = Json::parse(file, nullptr, /*allow_exceptions=*/false);
  if (document.is_discarded()) return refuse("it is cut off, or is not JSON");
  Trace trace;
  try {
    const Json& run = document.at("otherData");
    if (run.at("spillway_trace") != 1) return refuse("a newer Spillway wrote it; upgrade");
    trace.dropped_events = run.at("dropped_events");
    trace.prefetch_depth_bytes = run.at("prefetch_depth");
    trace.log_length = run.value("log_length", 1U);
    trace.ahead_share =
        run.value("ahead_elements", 0.0) / std::max(1.0, run.value("updated_elements", 0.0));
    trace.guessed_steps = run.value("guessed_steps", 0U);
    trace.wrong_guesses = run.value("wrong_guesses", 0U);
    trace.compact = run.at("state") == "compact";
    take_events(document.at("traceEvents"), trace);
  } catch (const Json::exception&) {
    return refuse(foreign);
  }
  if (trace.spans.empty() || trace.end <= trace.begin) {
    return refuse("it has no events yet; they are written every 30 seconds, and when the run ends");
  }
  return trace;
}

}  // namespace spillway::cli
