#include "engine/plan/planner.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include <algorithm>

#include "core/machine.h"
#include "core/sizes.h"
#include "core/status.h"
#include "core/stopwatch.h"

namespace spillway::engine {
namespace {

constexpr auto kSampleInterval = std::chrono::milliseconds(1);
// Heaps drift over a long run, so a limit has to hold this much more than was seen outside.
constexpr uint64_t kDriftShare = 32;

void raise(uint64_t& peak, uint64_t value) { peak = std::max(peak, value); }

void note(TierPlan& plan, const TierStats& now) {
  raise(plan.peak_bytes, now.used_bytes);
  for (const Role role : kRoles) raise(plan.bytes_by_role[role], now.bytes_by_role[role]);
}

// Raises the peaks of a plan until it is told to stop, and then once more.
void sample_peaks(const tier::TensorStore& store, const tier::OptionalDevice& device,
                  const std::atomic<bool>& stopping, Plan& plan) {
  uint64_t own_bytes = 0;
  for (bool last = false; !last; std::this_thread::sleep_for(kSampleInterval)) {
    last = stopping;
    Stats stats = store.stats();
    if (const tier::DeviceTier* const tier = device.get()) tier->replicas.report(stats);
    note(plan.device, stats.device);
    note(plan.host, stats.host);
    note(plan.disk, stats.disk);

    const uint64_t resident = resident_bytes();
    raise(plan.host.total_bytes, resident);
    // Measuring a fixed arena is slow. It never shrinks, so an old figure rules most samples out.
    if (!store.settings().elastic() && resident <= own_bytes + plan.host.outside_bytes) continue;
    own_bytes = store.resident_bytes();
    raise(plan.host.outside_bytes, minus_or_zero(std::min(resident, resident_bytes()), own_bytes));
  }
}

// What no refusal has shown: a limit that was passed unannounced, or leaves no room to drift.
std::string check_limits(const Config& config, const Plan& plan, bool pinned) {
  const auto beyond = [](const char* setting, Bytes limit, Bytes needed) {
    return absl::StrCat(setting, " is ", to_string(limit), "; set ", setting, " to ",
                        format_at_least(needed.count()), " or more");
  };
  const Bytes host = std::max(plan.host.min_limit, Bytes(plan.host.total_bytes));
  if (config.host_limit && host > *config.host_limit) {
    return beyond("host_limit", *config.host_limit, host) +
           (pinned ? ", or set a smaller host_budget beside it" : "");
  }
  if (config.device_limit && plan.device.min_limit > *config.device_limit) {
    return beyond("device_limit", *config.device_limit, plan.device.min_limit);
  }
  return "";
}

struct Pass {
  double seconds = 0;
  uint64_t read_bytes = 0;
  uint64_t written_bytes = 0;
  uint64_t written_state_bytes = 0;
};

// All ranks have to run the same passes, so they decide by sums.
absl::StatusOr<double> add_up(Group& group, const absl::StatusOr<double>& own) {
  return group.add_up("go on with a plan", own);
}

// The second pass has no state to read, and the third reads what was evicted before the order of
// use was known. So traffic is steady only in the fourth.
absl::StatusOr<Pass> rehearse(tier::TensorStore& store, Pipeline& pipeline, Group& group,
                              Turns::Rehearsal& rehearsal, std::span<const TrialStep> steps) {
  // A pass ends as a step does, with its update in flight. So its traffic is counted from the start
  // of one update to the start of the next, when no transfer can fall on either side.
  Stats counted = store.stats();
  const auto run = [&](const TrialStep& step) -> absl::StatusOr<Pass> {
    const Stopwatch timed;
    SPILLWAY_RETURN_IF_ERROR(step());
    const double seconds = timed.seconds();
    const Stats before = std::exchange(
        counted,
        std::exchange(rehearsal.stats_before_update, std::nullopt).value_or(store.stats()));
    return Pass{seconds, counted.disk_read_bytes - before.disk_read_bytes,
                counted.disk_written_bytes - before.disk_written_bytes,
                counted.disk.traffic_by_role.optimizer_state.bytes_in -
                    before.disk.traffic_by_role.optimizer_state.bytes_in};
  };

  const TrialStep* slowest = nullptr;
  double most_seconds = -1;
  for (const auto& step : steps) {
    Stalls unseen;
    SPILLWAY_RETURN_IF_ERROR(pipeline.wait_for_all(unseen));
    SPILLWAY_ASSIGN_OR_RETURN(const Pass pass, run(step));
    SPILLWAY_ASSIGN_OR_RETURN(const double seconds, add_up(group, pass.seconds));
    if (seconds > most_seconds) slowest = &step, most_seconds = seconds;
  }
  // Their room may be what makes the run spill, and so keep a log, whose room comes on top.
  SPILLWAY_RETURN_IF_ERROR(store.reserve_for_activations());
  SPILLWAY_ASSIGN_OR_RETURN(Pass pass, run(*slowest));
  for (int more = 0; more < 2; ++more) {
    SPILLWAY_ASSIGN_OR_RETURN(
        const double moved_bytes,
        add_up(group, static_cast<double>(pass.read_bytes + pass.written_bytes)));
    if (moved_bytes == 0) break;
    SPILLWAY_ASSIGN_OR_RETURN(pass, run(*slowest));
  }
  SPILLWAY_RETURN_IF_ERROR(store.reserve_for_activations());
  return pass;
}

void add_needs(tier::TensorStore& store, const tier::OptionalDevice& device, Plan& plan) {
  const uint64_t chunk_bytes = store.settings().chunk_bytes;
  const tier::Demand demand = store.take_demand();
  TierPlan& host = plan.host;
  raise(host.outside_bytes, store.limit().take_peak());
  host.min_budget = Bytes(std::max(demand.frames, kWorkingChunks + 1) * chunk_bytes);
  host.min_limit = Bytes(tier::HostLimit::limit_for(
      host.outside_bytes + host.outside_bytes / kDriftShare + host.min_budget.count()));
  host.min_budget = Bytes(store.settings().with_exchange(host.min_budget.count()));
  plan.disk.min_budget = Bytes(demand.slots * chunk_bytes);
  plan.disk.total_bytes = plan.disk.peak_bytes = store.stats().disk.used_bytes;

  tier::DeviceTier* const tier = device.get();
  if (tier == nullptr) return;
  // Frameworks keep what they have taken of a card, so their present use is their peak.
  const TierReport card = tier->replicas.memory_report();
  TierPlan& gpu = plan.device;
  gpu.outside_bytes = card.outside_bytes;
  gpu.total_bytes = card.outside_bytes + card.used_bytes;
  gpu.min_budget = Bytes(tier->replicas.take_demand());
  gpu.min_limit = Bytes(card.outside_bytes + gpu.min_budget.count());
}

}  // namespace

absl::StatusOr<Plan> make_plan(tier::TensorStore& store, const tier::OptionalDevice& device,
                               Logs& logs, Pipeline& pipeline, Group& group, Turns& turns,
                               std::span<const TrialStep> steps) {
  if (turns.rehearsal() != nullptr)
    return absl::FailedPreconditionError(
        "a plan is being made already; a step cannot make another");
  Turns::Rehearsal rehearsal;
  turns.set_rehearsal(&rehearsal);
  const absl::Cleanup done = [&] { turns.set_rehearsal(nullptr); };
  store.take_demand();
  store.limit().take_peak();
  if (tier::DeviceTier* const tier = device.get()) tier->replicas.take_demand();

  Plan plan;
  absl::StatusOr<Pass> pass;
  const uint64_t earlier_peak_bytes = peak_resident_bytes();
  {
    std::atomic<bool> stopping = false;
    auto sampler =
        try_start_thread("spillway-plan", [&] { sample_peaks(store, device, stopping, plan); });
    const absl::Cleanup stop_sampler = [&] {
      stopping = true;
      if (sampler.ok()) sampler->join();
    };
    absl::Status started = sampler.status();
    started.Update(logs.end_all().status());
    SPILLWAY_RETURN_IF_ERROR(
        add_up(group, started.ok() ? absl::StatusOr<double>(0) : started).status());
    pass = rehearse(store, pipeline, group, rehearsal, steps);
    Stalls unseen;
    SPILLWAY_RETURN_IF_ERROR(pipeline.wait_for_all(unseen));
  }
  // The kernel misses no peak, but knows only the highest of the process's life.
  if (const uint64_t peak = peak_resident_bytes(); peak > earlier_peak_bytes)
    raise(plan.host.total_bytes, peak);
  if (!pass.ok() && !absl::IsResourceExhausted(pass.status())) return pass.status();
  add_needs(store, device, plan);
  if (!pass.ok()) {
    plan.problem = std::string(pass.status().message());
    return plan;
  }
  plan.problem = check_limits(store.settings().config, plan, device.get() != nullptr);
  plan.fits = plan.problem.empty();
  plan.step_seconds = pass->seconds;
  // A log takes a whole cycle to show its traffic, so that is worked out from the state that
  // spilled.
  const auto with_log = [](uint64_t bytes, double change) {
    return static_cast<uint64_t>(std::max(0.0, static_cast<double>(bytes) + change));
  };
  const DiskTraffic change = logs.rehearsed_change(pass->written_state_bytes);
  plan.disk_read_bytes = with_log(pass->read_bytes, change.read_bytes);
  plan.disk_written_bytes = with_log(pass->written_bytes, change.written_bytes);
  if (pass->written_state_bytes > 0) plan.log_length = logs.length();
  constexpr double kSecondsPerDay = 86400;
  plan.terabytes_written_per_day =
      static_cast<double>(plan.disk_written_bytes) / 1e12 * kSecondsPerDay / pass->seconds;
  return plan;
}

}  // namespace spillway::engine
