#include "engine/plan/interleaver.h"

#include <absl/container/flat_hash_set.h>

#include <bit>

#include "core/status.h"
#include "core/wire.h"
#include "engine/plan/blocks.h"
#include "engine/plan/grouping.h"

namespace spillway::engine {
namespace {

// A block takes at most this share of its tier, and as much is fetched ahead.
constexpr uint64_t kBlockShare = 4;
// What waiting micro-batches keep alive may add this share of a fixed budget to the process.
constexpr uint64_t kLiveShareOfBudget = 16;
constexpr uint64_t kLeastLiveBytes = Bytes::mib(16).count();
// Under a limit they take it from Spillway, which gives way.
constexpr uint64_t kLiveShareUnderLimit = 3;
// Room is reserved for micro-batches that are this much larger than the profile.
constexpr double kGrowth = 1.25;

void add_tensors(const MicroBatchProfile& profile, StepLoad& load) {
  absl::flat_hash_set<std::pair<uint64_t, bool>> seen;
  for (const MicroBatchProfile::Point& point : profile.points) {
    for (const auto& [weights, bytes, gradient] : point.uses) {
      if (seen.emplace(weights, gradient).second)
        (gradient ? load.gradient_bytes : load.weight_bytes) += static_cast<double>(bytes);
    }
  }
}

}  // namespace

// The ranks follow the blocks of rank 0, so that they gather and send the same things together.
absl::StatusOr<Interleaving> Interleaver::plan(const MicroBatchProfile& profile,
                                               uint64_t micro_batches, Group& ranks) {
  Interleaving agreed = plan_own(profile, micro_batches, ranks.ranks());
  SPILLWAY_ASSIGN_OR_RETURN(
      const std::vector<std::string> notes,
      ranks.all_gather("interleave micro-batches", wire::packed(agreed.group_size, agreed.stops)));
  for (const std::string& note : notes)
    agreed.group_size = std::min(agreed.group_size, wire::unpacked<uint64_t>(note));
  agreed.stops = wire::unpacked<std::vector<Interleaving::Stop>>(
      std::string_view(notes[0]).substr(sizeof(uint64_t)));
  group_size_ = agreed.group_size;
  return agreed;
}

Interleaving Interleaver::plan_own(const MicroBatchProfile& profile, uint64_t micro_batches,
                                   int ranks) {
  tier::DeviceTier* const device = profile.tier == Tier::kDevice ? device_.get() : nullptr;
  const Settings& settings = store_.settings();
  const bool is_fixed =
      device != nullptr ? device->replicas.has_fixed_budget() : !settings.elastic();
  const uint64_t host_bytes = store_.stats().host.budget_bytes;
  // Under a limit the last plan has taken some of the budget, which must not shrink the next.
  const uint64_t tier_bytes = (device != nullptr ? device->replicas.budget_bytes() : host_bytes) +
                              (is_fixed ? 0 : added_bytes_.load());
  const uint64_t spare_bytes = is_fixed ? std::max(kLeastLiveBytes, tier_bytes / kLiveShareOfBudget)
                                        : tier_bytes / kLiveShareUnderLimit;
  // By default, what the others keep alive first takes the place of saved activations.
  const uint64_t credit_bytes = profile.outside_bytes ? 0 : profile.saved_bytes;
  const uint64_t live_room_bytes = spare_bytes + credit_bytes;

  const tier::Census census = store_.census();
  StepLoad load{
      .micro_batches = micro_batches,
      .state_bytes =
          static_cast<double>(census.ledger.most_of(Role::kOptimizerState) * settings.chunk_bytes),
      .host_bytes = std::max(0.0, static_cast<double>(host_bytes) * census.thresholds.host.low -
                                      static_cast<double>(store_.read_ahead_bytes())),
      .device_bytes = device != nullptr ? static_cast<double>(tier_bytes) : 0,
      .on_device = device != nullptr,
      .ranks = ranks,
      .pass_seconds = profile.seconds,
      .drive = census.drive};
  add_tensors(profile, load);

  std::vector<Grouping> options;
  std::vector<Blocks> blocks;
  const auto outside_bytes = [&](uint64_t size, const Blocks& own) {
    return profile.outside_bytes.value_or(minus_or_zero(credit_bytes, (size - 1) * own.live_bytes));
  };
  for (const uint64_t size : group_sizes(micro_batches)) {
    // The room is rounded, so that a budget which varies a little gives the same blocks.
    Blocks own = size == 1 ? Blocks{}
                           : find_blocks(profile.points, std::bit_floor(tier_bytes / kBlockShare),
                                         live_room_bytes / (size - 1));
    if (size > 1 && own.count < 2) continue;
    const uint64_t stored = minus_or_zero(size * profile.saved_bytes, outside_bytes(size, own));
    options.push_back({size, static_cast<double>(stored), own.repeated_share});
    blocks.push_back(std::move(own));
  }

  for (size_t at = 0;; ++at) {
    at += load.choose(std::span(options).subspan(at));
    const auto [size, stored_bytes, repeated_share] = options[at];
    const uint64_t more_bytes =
        static_cast<uint64_t>(kGrowth * stored_bytes) + (size - 1) * profile.unsummed_bytes;
    if (size > 1 && !reserve(more_bytes)) continue;
    const uint64_t live_bytes = std::max<uint64_t>(blocks[at].live_bytes, 1);
    added_bytes_ = minus_or_zero((size - 1) * live_bytes, credit_bytes);
    double capacity = 1 + static_cast<double>(live_room_bytes) / static_cast<double>(live_bytes);
    // Ranks whose groups differ sum their gradients in another order, so only memory parts them.
    if (ranks == 1 && stored_bytes > 0)
      capacity = std::min(capacity, kGrowth * static_cast<double>(size));
    const uint64_t outside = outside_bytes(size, blocks[at]);
    return {size, std::move(blocks[at].stops), outside, capacity};
  }
}

bool Interleaver::reserve(uint64_t bytes) const {
  auto [ledger, frames, thresholds, drive] = store_.census();
  const uint64_t before = ledger.slots_needed(frames, thresholds);
  ledger.existing[Role::kActivation] += divide_up(bytes, store_.settings().chunk_bytes);
  if (thresholds.lowest_tier.activation == Tier::kHost &&
      2 * ledger.host_only(thresholds) > frames) {
    return false;
  }
  const uint64_t more = ledger.slots_needed(frames, thresholds) - before;
  return more == 0 || store_.reserve_spare(more, 0);
}

}  // namespace spillway::engine
