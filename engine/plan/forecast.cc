#include "engine/plan/forecast.h"

#include <algorithm>
#include <cmath>

#include "core/block_cyclic.h"
#include "engine/plan/grouping.h"
#include "engine/train/log_length.h"
#include "optim/update_rule.h"
#include "tier/host/ledger.h"

namespace spillway::engine {
namespace {

// The buffers are those that Engine::add_parameter makes or reserves.
tier::Ledger count_buffers(const Settings& settings, const Workload& workload, Forecast& forecast) {
  const Config& config = settings.config;
  tier::Ledger ledger;
  PerRole<tier::Tally> tallies;
  const auto announce = [&](Role role, uint64_t bytes, uint64_t count) {
    ledger.announced[role] =
        tallies[role].add(bytes, static_cast<int64_t>(count), settings.chunk_bytes);
  };
  uint64_t copy_bytes = 0;
  for (const auto& [dtype, whole, count] : workload.trained) {
    const uint64_t elements = BlockCyclic::of_elements(whole, workload.ranks).size_at(0);
    const auto add = [&, times = count](Role role, uint64_t bytes) {
      announce(role, bytes, times);
      forecast.bytes[role] += bytes * times;
    };
    forecast.parameters += whole * count;
    forecast.own_parameters += elements * count;
    forecast.weight_bytes += whole * count * size_of(dtype);
    add(Role::kParameter, elements * size_of(dtype));
    add(Role::kOptimizerState, elements * optim::master_bytes(dtype, config.state));
    const optim::UpdateRule& rule = optim::UpdateRule::of(workload.rule, config.state);
    for (const optim::StateArray& array : rule.arrays.first(rule.arrays_for(workload.rule)))
      add(Role::kOptimizerState, array.bytes_of(elements));
    if (config.accumulate_in_fp32 && dtype != DType::kFloat32) {
      add(Role::kGradient, elements * sizeof(float));
      announce(Role::kGradient, elements * size_of(dtype), count);
    } else {
      add(Role::kGradient, elements * size_of(dtype));
    }
    if (optim::MasterFormat{dtype}.is_split())
      copy_bytes = std::max(copy_bytes, elements * size_of(dtype));
  }
  announce(Role::kGradient, std::min(copy_bytes, settings.host_budget_bytes), 1);
  return ledger;
}

// The room that the watermarks and reading ahead leave.
uint64_t usable_host_bytes(const Settings& settings) {
  const Thresholds& thresholds = settings.config.thresholds;
  const auto budget = static_cast<double>(settings.host_budget_bytes);
  return minus_or_zero(static_cast<uint64_t>(budget * thresholds.host.low),
                       prefetch_bytes(thresholds, usual_size_of(settings.host_budget_bytes,
                                                                settings.host_limit_bytes)));
}

struct Groups {
  Grouping grouping;
  DiskTraffic traffic;  // of their activations
};

// As the engine chooses, but that every block is taken to fit.
Groups choose_groups(const Settings& settings, const Workload& workload, const Rates& rates,
                     const Forecast& forecast) {
  if (!workload.activation_bytes) return {};
  const std::optional<Bytes> device = settings.config.device_budget;
  const StepLoad load{.micro_batches = workload.micro_batches,
                      .weight_bytes = static_cast<double>(forecast.weight_bytes),
                      .gradient_bytes = static_cast<double>(forecast.weight_bytes),
                      .state_bytes = static_cast<double>(forecast.bytes.optimizer_state),
                      .host_bytes = static_cast<double>(usable_host_bytes(settings)),
                      .device_bytes = static_cast<double>(device.value_or(Bytes()).count()),
                      .on_device = device || rates.link_bytes_per_second > 0,
                      .ranks = workload.ranks,
                      .pass_seconds = rates.pass_seconds,
                      .drive = rates.drive};
  std::vector<Grouping> options;
  for (const uint64_t size : group_sizes(workload.micro_batches)) {
    options.push_back(
        {size, static_cast<double>(size - 1) * static_cast<double>(*workload.activation_bytes)});
  }
  const Grouping chosen = options[load.choose(options)];
  return {chosen, load.activation_traffic(chosen)};
}

// What is used most often stays.
uint64_t place_on_host(const Settings& settings, Forecast& forecast) {
  const Thresholds& thresholds = settings.config.thresholds;
  const uint64_t usable = usable_host_bytes(settings);
  uint64_t room = usable;
  for (const Tier lowest : {Tier::kHost, Tier::kDisk}) {
    for (const Role role : {Role::kGradient, Role::kParameter, Role::kOptimizerState}) {
      if (thresholds.lowest_tier[role] != lowest) continue;
      const uint64_t all = forecast.bytes[role];
      forecast.host_bytes[role] = lowest == Tier::kHost ? all : std::min(all, room);
      room = minus_or_zero(room, all);
    }
  }
  return usable;
}

// The engine chooses for each tensor, and this for all of them together.
void add_log(const Settings& settings, const Workload& workload, const Rates& rates,
             uint64_t free_bytes, Forecast& forecast) {
  const Config& config = settings.config;
  const auto spilled = [&](Role role) {
    return static_cast<double>(forecast.bytes[role] - forecast.host_bytes[role]);
  };
  if (spilled(Role::kOptimizerState) == 0) return;
  const auto weights = static_cast<double>(forecast.bytes.parameter);
  const auto gradients = static_cast<double>(forecast.bytes.gradient);
  const auto state = static_cast<double>(forecast.bytes.optimizer_state);
  const LogLoad load{
      weights, gradients, state,
      (spilled(Role::kParameter) + spilled(Role::kGradient)) / (weights + gradients)};
  const double room =
      config.disk_budget
          ? static_cast<double>(config.disk_budget->count())
          : static_cast<double>(free_bytes) -
                (config.log_length ? 0 : 2 * static_cast<double>(forecast.checkpoint_bytes));
  int longest = kMaxLogLength;
  for (const auto& [dtype, elements, count] : workload.trained) {
    longest = std::min(
        longest, longest_log_for(optim::UpdateRule::of(workload.rule, config.state), workload.rule,
                                 dtype, config.accumulate_in_fp32 ? DType::kFloat32 : dtype));
  }
  while (longest > 1 && static_cast<double>(forecast.spill_bytes) + load.room_bytes(longest) > room)
    --longest;
  const double pass_seconds =
      rates.parameters_per_second > 0
          ? static_cast<double>(forecast.own_parameters) / rates.parameters_per_second
          : 0;
  const double both = rates.disk_bytes_per_second;
  const int length =
      config.log_length
          ? std::min(*config.log_length, longest)
          : load.best_length(longest,
                             rates.drive.known() ? rates.drive : tier::DriveRates{both, both},
                             pass_seconds);

  const double share = spilled(Role::kOptimizerState) / state;
  const auto change = [&](uint64_t& bytes, double DiskTraffic::* kind) {
    bytes = static_cast<uint64_t>(static_cast<double>(bytes) +
                                  share * (load.traffic(length).*kind - load.traffic(1).*kind));
  };
  change(forecast.read_bytes, &DiskTraffic::read_bytes);
  change(forecast.written_bytes, &DiskTraffic::written_bytes);
  forecast.later_written_bytes = std::min(forecast.later_written_bytes, forecast.written_bytes);
  forecast.log_length = length;
  forecast.log_bytes = static_cast<uint64_t>(load.room_bytes(length));
  forecast.kernel_passes = 1 + share * (LogLoad::passes(length) - 1);

  // It is taken that gradients are clipped, which every bit of an fp32 weight would show.
  if (config.update_ahead == false ||
      std::ranges::count(workload.trained, DType::kFloat32, &Workload::Tensors::dtype) > 0) {
    return;
  }
  const tier::DriveRates drive = rates.drive.known() ? rates.drive : tier::DriveRates{1, 1};
  const auto [read, written] = load.traffic(length);
  const double folds =
      drive.seconds_for(state + weights + (length - 1) * gradients, state) / length;
  forecast.ahead_share = length > 1 ? 1 - folds / drive.seconds_for(read, written) : 0;
  forecast.always_ahead = config.update_ahead.has_value();
}

}  // namespace

Forecast forecast(const Settings& settings, const Workload& workload, const Rates& rates,
                  uint64_t free_bytes) {
  const Thresholds& thresholds = settings.config.thresholds;
  const uint64_t chunk = settings.chunk_bytes;
  Forecast made;
  const tier::Ledger ledger = count_buffers(settings, workload, made);
  made.least_host_bytes = (ledger.host_only(thresholds) + kWorkingChunks + 1) * chunk;
  made.roomy_host_bytes = std::max(
      made.least_host_bytes,
      (ledger.bound_for(Tier::kHost, thresholds) + ledger.bound_for(Tier::kDisk, thresholds)) *
          chunk);
  made.spill_bytes = ledger.slots_needed(settings.frames(), thresholds) * chunk;
  made.checkpoint_bytes = made.bytes.parameter + made.bytes.optimizer_state;

  const uint64_t weights = made.bytes.parameter;
  const auto [grouping, activations] = choose_groups(settings, workload, rates, made);
  made.group_size = grouping.size;
  const uint64_t passes = divide_up(workload.micro_batches, made.group_size);
  made.device_bytes = std::min(weights, settings.config.device_budget.value_or(Bytes()).count());
  made.link_bytes =
      std::max(made.device_bytes + 2 * passes * (weights - made.device_bytes), passes * weights);
  if (workload.ranks > 1) {
    // Each pass gathers the weights anew, and each micro-batch scatters their gradients.
    made.device_bytes = 0;
    made.link_bytes = 2 * passes * made.weight_bytes;
    made.network_bytes = (2 * passes + workload.micro_batches) * weights * (workload.ranks - 1);
  }
  made.link_bytes += passes * static_cast<uint64_t>(grouping.stored_bytes);
  made.read_bytes = static_cast<uint64_t>(activations.read_bytes);
  made.written_bytes = static_cast<uint64_t>(activations.written_bytes);
  made.host_bytes = made.bytes;
  if (made.spill_bytes == 0) return made;

  const uint64_t usable = place_on_host(settings, made);
  const auto spilled = [&](Role role) { return made.bytes[role] - made.host_bytes[role]; };
  // The update reads and writes what did not stay. Backward starts with memory full of weights.
  const uint64_t absent =
      spilled(Role::kParameter) + spilled(Role::kGradient) + spilled(Role::kOptimizerState);
  const uint64_t reread =
      std::min(spilled(Role::kParameter), minus_or_zero(weights - made.device_bytes, usable));
  const uint64_t each_pass = minus_or_zero(spilled(Role::kParameter), made.device_bytes);
  // What it wrote last stays until the next gradients take its place.
  made.later_written_bytes =
      std::min(absent, made.host_bytes[Role::kGradient]) + (passes - 1) * spilled(Role::kGradient);
  made.later_read_bytes = (passes - 1) * (spilled(Role::kGradient) + 2 * each_pass);
  made.written_bytes += absent + (passes - 1) * spilled(Role::kGradient);
  made.read_bytes += absent + reread + made.later_read_bytes;
  add_log(settings, workload, rates, free_bytes, made);
  return made;
}

// The last backward pass hides what is worked out ahead, and only the first forward pass can hide
// the rest of the update. On CPUs that pass loses about two of them while the update runs, and
// shares them with the drive, which is taken to cost one unless that was measured.
double step_seconds(const Forecast& forecast, const Workload& workload, const Rates& rates) {
  constexpr double kForwardShare = 1.0 / 3;
  constexpr double kLeastShare = 0.05;
  const auto seconds = [](uint64_t amount, double rate) {
    return rate > 0 ? static_cast<double>(amount) / rate : 0;
  };
  // Writes that are slow once the drive's cache is full may not show in the rate of both together.
  const auto disk_seconds = [&](uint64_t read, uint64_t written) {
    return std::max(seconds(read + written, rates.disk_bytes_per_second),
                    rates.drive.known() ? rates.drive.seconds_for(static_cast<double>(read),
                                                                  static_cast<double>(written))
                                        : 0);
  };
  const double drive = disk_seconds(forecast.read_bytes - forecast.later_read_bytes,
                                    forecast.written_bytes - forecast.later_written_bytes);
  const double later = disk_seconds(forecast.later_read_bytes, forecast.later_written_bytes);
  const double update =
      forecast.kernel_passes * seconds(forecast.own_parameters, rates.parameters_per_second);
  const bool on_cpus = rates.link_bytes_per_second == 0 && rates.pass_seconds > 0;
  const double lost = on_cpus ? std::min(1.0, 2.0 / rates.cpus) : 0;
  const Sharing sharing = on_cpus ? rates.sharing.value_or(Sharing{1 - lost / 2}) : Sharing();
  const double computing_share = std::clamp(sharing.computing, kLeastShare, 1.0);
  const double drive_share = std::clamp(sharing.drive, kLeastShare, 1.0);
  // Both run until one has ended, and the other then has the machine.
  const auto side_by_side = [&](double computing, double moving) {
    const double together = std::min(computing / computing_share, moving / drive_share);
    return computing + moving - together * (computing_share + drive_share - 1);
  };
  const auto groups = static_cast<double>(divide_up(workload.micro_batches, forecast.group_size));
  const double forward =
      rates.pass_seconds * static_cast<double>(forecast.group_size) * kForwardShare;
  const double passes = rates.pass_seconds * static_cast<double>(workload.micro_batches);
  const double rest = std::max({side_by_side(passes, later),
                                seconds(forecast.link_bytes, rates.link_bytes_per_second),
                                seconds(forecast.network_bytes, rates.network_bytes_per_second)});
  // With that share of the update done ahead.
  const auto step = [&](double share) {
    const double left = 1 - share;
    return std::max(rest, side_by_side(passes + lost * share * update, later + share * drive)) -
           forward +
           std::max(left * update, side_by_side(forward + lost * left * update, left * drive));
  };
  if (forecast.ahead_share == 0 || drive == 0 || (on_cpus && !forecast.always_ahead))
    return step(0);
  constexpr double kRightGuesses = 0.9;
  const double idle = (rest - later) / groups - forward;
  const double share = std::clamp(idle / std::max(drive, update), 0.0, forecast.ahead_share);
  return std::lerp(step(0), step(share), kRightGuesses);
}

}  // namespace spillway::engine
