// Where a traced run waited, and which setting is most likely to help.

#include <absl/strings/str_format.h>

#include <algorithm>

#include "cli/terminal.h"
#include "cli/trace.h"
#include "core/sizes.h"

namespace spillway::cli {
namespace {

constexpr std::array kCauses = {"disk", "host", "update", "device", "rank"};
constexpr size_t kListedTensors = 20;
// The store is still learning the order of use during these.
constexpr size_t kLearningSteps = 2;
constexpr double kNegligibleWaiting = 0.03;
constexpr double kSaturated = 0.7;

// Disjoint, and in order.
using Periods = std::vector<std::pair<double, double>>;

double length_of(const Periods& periods) {
  double seconds = 0;
  for (const auto& [begin, end] : periods) seconds += end - begin;
  return seconds;
}

// How much of `whole` the others cover.
double covered_share(const Periods& whole, const Periods& others) {
  double seconds = 0;
  for (size_t a = 0, b = 0; a < whole.size() && b < others.size();) {
    seconds += std::max(0.0, std::min(whole[a].second, others[b].second) -
                                 std::max(whole[a].first, others[b].first));
    ++(whole[a].second < others[b].second ? a : b);
  }
  return whole.empty() ? 0 : seconds / length_of(whole);
}

struct Waits {
  std::string name;
  size_t count = 0;
  double seconds = 0;
  double longest_seconds = 0;
  double longest_at = 0;
  std::array<double, kCauses.size()> by_cause{};

  std::string cause() const {
    return kCauses[std::ranges::max_element(by_cause) - by_cause.begin()];
  }
};

class Analysis {
 public:
  explicit Analysis(const Trace& trace) : trace_(trace), begin_(trace.begin), end_(trace.end) {
    const std::vector<Trace::Span> steps = spans_of("step");
    if (steps.size() > kLearningSteps + 1) {
      begin_ = steps[kLearningSteps].begin;
      end_ = steps.back().end;
      steps_ = steps.size() - kLearningSteps;
    }
    std::map<std::string, Waits> by_name;
    for (size_t cause = 0; cause < kCauses.size(); ++cause) {
      for (const auto& [begin, end, subject] :
           spans_of(std::string("wait for ") + kCauses[cause])) {
        for (Waits* waits : {&total_, &by_name[subject]}) {
          ++waits->count;
          waits->seconds += end - begin;
          waits->by_cause[cause] += end - begin;
          if (end - begin > waits->longest_seconds)
            waits->longest_seconds = end - begin, waits->longest_at = begin;
        }
        by_name[subject].name = subject;
      }
    }
    for (auto& [name, waits] : by_name) tensors_.push_back(std::move(waits));
    std::ranges::stable_sort(tensors_, std::greater{}, &Waits::seconds);
  }

  Json summary() const {
    const auto [setting, reason] = advice();
    Json json = {{"begin_seconds", begin_},
                 {"end_seconds", end_},
                 {"steady_steps", steps_},
                 {"dropped_events", trace_.dropped_events},
                 {"log_length", trace_.log_length},
                 {"folding_share", share_of(periods_of({"fold"}))},
                 {"ahead_share", trace_.ahead_share},
                 {"guessed_steps", trace_.guessed_steps},
                 {"wrong_guesses", trace_.wrong_guesses},
                 {"waiting_share", waiting_share()},
                 {"busy_share",
                  {{"disk", share_of(disk_periods())},
                   {"adam", share_of(periods_of({"update", "update ahead"}))},
                   {"link", share_of(periods_of({"upload", "download"}))}}},
                 {"advice", {{"setting", setting}, {"reason", reason}}},
                 {"stalls", Json::array()}};
    for (size_t cause = 0; cause < kCauses.size(); ++cause)
      json["waiting_seconds"][kCauses[cause]] = total_.by_cause[cause];
    for (const Waits& each : std::span(tensors_).first(std::min(kListedTensors, tensors_.size()))) {
      json["stalls"].push_back({{"tensor", each.name},
                                {"seconds", each.seconds},
                                {"count", each.count},
                                {"cause", each.cause()},
                                {"longest_seconds", each.longest_seconds},
                                {"longest_at_seconds", each.longest_at}});
    }
    return json;
  }

 private:
  // Cut to the time that is analysed.
  std::vector<Trace::Span> spans_of(const std::string& activity) const {
    std::vector<Trace::Span> spans;
    if (const auto found = trace_.spans.find(activity); found != trace_.spans.end()) {
      for (const auto& [begin, end, subject] : found->second) {
        if (std::min(end, end_) > std::max(begin, begin_))
          spans.push_back({std::max(begin, begin_), std::min(end, end_), subject});
      }
    }
    return spans;
  }

  Periods periods_of(std::initializer_list<std::string> activities) const {
    Periods all;
    for (const std::string& activity : activities) {
      for (const Trace::Span& span : spans_of(activity)) all.emplace_back(span.begin, span.end);
    }
    std::ranges::sort(all);
    Periods merged;
    for (const auto& [begin, end] : all) {
      if (merged.empty() || merged.back().second < begin) merged.emplace_back(begin, end);
      merged.back().second = std::max(merged.back().second, end);
    }
    return merged;
  }

  Periods disk_periods() const { return periods_of({"read ahead", "read on demand", "write"}); }
  double share_of(const Periods& periods) const { return length_of(periods) / (end_ - begin_); }
  double waiting_share() const {
    return share_of(periods_of(
        {"wait for disk", "wait for host", "wait for update", "wait for device", "wait for rank"}));
  }

  // The setting, which is empty if none would help, and why.
  std::pair<std::string, std::string> advice() const {
    if (waiting_share() < kNegligibleWaiting) {
      return {"",
              "The trainer hardly waits for Spillway, so no setting would make it much faster."};
    }
    const std::string cause = total_.cause();
    const size_t on_demand = spans_of("read on demand").size();
    const size_t ahead = spans_of("read ahead").size();
    const Waits& worst = tensors_.front();
    if (cause == "device") {
      return {"device_budget",
              "Most waiting is for the device. Raise its budget, so that more weights stay there. "
              "A trainer that runs ahead of a busy GPU waits in this way too, and loses nothing."};
    }
    if (cause == "rank") {
      return {"",
              "Most waiting is for other ranks, or for shares that their owners were still reading "
              "or updating. Compare the ranks' reports: the one that waits least holds the others "
              "up. If all wait alike, see whether the drives or the network are busy."};
    }
    if (cause == "disk" && ahead > 0 && worst.by_cause[0] > total_.seconds / 2 &&
        !worst.name.starts_with('(')) {
      return {
          "set_lowest_tier",
          absl::StrFormat("%.0f%% of the waiting is for reads of %s. Keep it in host memory, or "
                          "prefetch it before it is used.",
                          100 * worst.by_cause[0] / total_.seconds, worst.name)};
    }
    if (on_demand > ahead) {
      return {
          "thresholds.prefetch_depth",
          absl::StrFormat("%d of %d reads began only when their bytes were needed. Raise the depth "
                          "from %s or leave it "
                          "unset, and use tensors in the same order in each step.",
                          on_demand, on_demand + ahead, format_bytes(trace_.prefetch_depth_bytes))};
    }
    const Periods waits = periods_of({"wait for " + cause});
    const double disk_busy = covered_share(waits, disk_periods());
    const double adam_busy = covered_share(waits, periods_of({"update"}));
    if (cause == "update" && adam_busy > std::max(kSaturated, disk_busy)) {
      return {"threads",
              absl::StrFormat("Most waiting is for updates, and Adam computes for "
                              "%.0f%% of it. Give it more threads and cores%s.",
                              100 * adam_busy,
                              trace_.log_length > 1 ? ", or set a shorter log_length" : "")};
    }
    if (cause == "host" && share_of(disk_periods()) < kSaturated) {
      return {
          "thresholds.host.low",
          "Most waiting is for room in host memory, though the drive has time to spare. Lower the "
          "watermarks, so that writing starts sooner."};
    }
    if (disk_busy > kSaturated) {
      return {"host_budget",
              absl::StrFormat("The drive is busy for %.0f%% of the waiting. Each byte of budget "
                              "saves it about two in a step. "
                              "Or add a drive to spill_dirs%s.",
                              100 * disk_busy, trace_.compact ? "" : ", or set state to compact")};
    }
    return {"thresholds.prefetch_depth",
            absl::StrFormat("The drive is idle for %.0f%% of the waiting. Raise the depth from %s, "
                            "and try spillway tune.",
                            100 * (1 - disk_busy), format_bytes(trace_.prefetch_depth_bytes))};
  }

  const Trace& trace_;
  double begin_;
  double end_;
  size_t steps_ = 0;  // zero if the whole trace is analysed
  Waits total_;
  std::vector<Waits> tensors_;
};

}  // namespace

Json summarize(const Trace& trace) { return Analysis(trace).summary(); }

}  // namespace spillway::cli
