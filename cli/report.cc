// spillway report

#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <cmath>

#include "cli/terminal.h"
#include "cli/trace.h"
#include "core/status.h"

namespace spillway::cli {

// report.html, as CMake embeds it.
extern const char* const kReportPage;

namespace {

// Spans are flat triples of beginning, length and the index of a name, in microseconds.
Json timeline_of(const Trace& trace) {
  const auto micros = [](double seconds) { return std::llround(seconds * 1e6); };
  Json timeline = {{"begin", micros(trace.begin)},
                   {"end", micros(trace.end)},
                   {"names", Json::array()},
                   {"spans", Json::object()},
                   {"samples", Json::object()}};
  std::map<std::string, size_t> indices;
  for (const auto& [activity, spans] : trace.spans) {
    std::vector<int64_t> triples;
    for (const auto& [begin, end, subject] : spans) {
      const auto [name, is_new] = indices.emplace(subject, indices.size());
      if (is_new) timeline["names"].push_back(subject);
      triples.insert(triples.end(),
                     {micros(begin), micros(end - begin), static_cast<int64_t>(name->second)});
    }
    timeline["spans"][activity] = triples;
  }
  for (const auto& [tier, samples] : trace.samples) {
    Json& rows = timeline["samples"][tier];
    for (const auto& [time, bytes] : samples) rows.push_back({micros(time), bytes});
  }
  return timeline;
}

std::string describe(const Json& summary) {
  std::string text = absl::StrFormat("The trainer waits for %.1f%% of the time.\n",
                                     100 * summary["waiting_share"].get<double>());
  if (summary["log_length"] > 1)
    text += "Optimizer state is rewritten once in " + summary["log_length"].dump() + " steps.\n";
  if (summary["guessed_steps"] > 0) {
    text += absl::StrFormat(
        "%.0f%% of the update was done during backward. %s of %s guesses were wrong.\n",
        100 * summary["ahead_share"].get<double>(), summary["wrong_guesses"].dump(),
        summary["guessed_steps"].dump());
  }
  Rows rows = {{"Tensor", "Waited", "Times", "Mostly for"}};
  for (const Json& stall : summary["stalls"]) {
    if (rows.size() > 5) break;
    rows.push_back(
        {stall["tensor"], format_seconds(stall["seconds"]), stall["count"].dump(), stall["cause"]});
  }
  if (rows.size() > 1) text += "\n" + table(rows) + "\n";
  const std::string setting = summary["advice"]["setting"];
  if (!setting.empty()) text += "Most likely to help: " + setting + ". ";
  return text + printable(summary["advice"]["reason"]) + "\n";
}

}  // namespace

absl::StatusOr<Result> report(const std::filesystem::path& trace,
                              const std::filesystem::path& output) {
  std::error_code ignored;
  if (std::filesystem::equivalent(trace, output, ignored)) {
    return absl::InvalidArgumentError("the page would replace its trace; give another --output");
  }
  SPILLWAY_RETURN_IF_ERROR(check_writable(output));
  SPILLWAY_ASSIGN_OR_RETURN(const Trace read, Trace::read(trace));
  Json summary = summarize(read);
  const Json data = {{"summary", summary}, {"timeline", timeline_of(read)}};
  // With no "<", a tensor's name cannot end the element that holds the data.
  const std::string embedded = absl::StrReplaceAll(data.dump(), {{"<", "\\u003c"}});
  SPILLWAY_RETURN_IF_ERROR(
      write_file(output, absl::StrReplaceAll(kReportPage, {{"REPORT_DATA", embedded}})));
  const std::string text = describe(summary) + "Wrote " + output.string() + ".\n";
  summary["output"] = output.string();
  return Result{text, std::move(summary)};
}

}  // namespace spillway::cli
