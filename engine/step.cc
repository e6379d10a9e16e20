#include "engine/step.h"

#include <absl/container/btree_map.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cmath>

#include "core/notice.h"
#include "core/status.h"
#include "engine/device_tier.h"
#include "engine/gradients.h"
#include "engine/masters.h"
#include "engine/state.h"

namespace spillway::engine {
namespace {

// Loss scaling that halves an absurd scale at each skip has found its level long before this.
constexpr uint64_t kMostSkipsInARow = 100;

// A parameter that has a gradient in this step.
struct Participant {
  std::shared_ptr<Tensor> weights;
  std::shared_ptr<Tensor> gradient;
  std::shared_ptr<State> state;
  Segment range;
  const AdamOptions* options;
  Tick due = 0;  // when its weights are next needed
};

absl::StatusOr<Participant> enlist(Core& core, const Parameter& parameter,
                                   std::shared_ptr<Tensor> gradient, const AdamOptions& options) {
  SPILLWAY_ASSIGN_OR_RETURN(auto found, core.find_on_host(parameter.weights));
  SPILLWAY_ASSIGN_OR_RETURN(auto state, core.find(parameter.state));
  Tensor& weights = *found;
  SPILLWAY_ASSIGN_OR_RETURN(const Segment range,
                            check_range(weights, parameter.offset_elements, state->elements));
  if ((gradient->dtype != weights.dtype && gradient->dtype != DType::kFloat32) ||
      gradient->elements != state->elements) {
    return absl::InvalidArgumentError(
        absl::StrCat(weights.name(), " is trained as ", state->elements, " elements of ",
                     to_string(weights.dtype), ", but its gradient has ", gradient->elements,
                     " of ", to_string(gradient->dtype)));
  }
  SPILLWAY_RETURN_IF_ERROR(make_trainable(core, weights));
  if (options.amsgrad && !state->v_max) make_v_max(core, *state);
  const MutexLock lock(weights.mutex);
  SPILLWAY_RETURN_IF_ERROR(check_unleased(weights));
  if (!core.rehearsing) SPILLWAY_RETURN_IF_ERROR(settle_masters(core, weights, range));
  return Participant{found, std::move(gradient), std::move(state), range, &options};
}

// Also gives a gradient of zeros its buffer, so that the reservation before the step counts it.
absl::StatusOr<bool> is_finite(Core& core, Tensor& gradient) {
  const MutexLock lock(gradient.mutex);
  stored_gradient(core, gradient, Access::kRead);
  SPILLWAY_ASSIGN_OR_RETURN(const double squares, sum_of_squares(core, gradient));
  return std::isfinite(squares) && std::isfinite(gradient.gradient.scale);
}

absl::Status await_earlier_updates(Core& core, const Participant& participant) {
  for (Tensor* tensor : {participant.weights.get(), participant.gradient.get()}) {
    const MutexLock lock(tensor->mutex);
    SPILLWAY_RETURN_IF_ERROR(core.await_updates(*tensor));
  }
  if (!participant.state->update) return absl::OkStatus();
  Stalls stall;
  const absl::Status status = core.pipeline.wait(participant.state->update, stall);
  core.charge(*participant.weights, stall);
  return status;
}

Update make_update(Core& core, const Participant& participant, Tick cycle) {
  Tensor& weights = *participant.weights;
  Tensor& gradient = *participant.gradient;
  State& state = *participant.state;
  Update update{.name = weights.name(),
                .elements = state.elements,
                .weight_dtype = weights.dtype,
                .format = core.state_format(),
                .seed = state.seed,
                .step = state.steps + 1,
                .due = participant.due,
                .rehearsal = core.rehearsing};
  const Tick next_step = update.due + cycle;
  {
    const MutexLock lock(weights.mutex);
    const uint64_t offset = participant.range.begin;
    weights.trained = true;
    ++weights.leases.host_writers;
    core.invalidate_replica(weights);
    update.streams[Update::kWeights] = {weights.values, size_of(weights.dtype), Access::kWrite,
                                        update.due, offset};
    update.streams[Update::kMaster] = {weights.master,
                                       optim::master_bytes(weights.dtype, update.format),
                                       Access::kWrite, next_step, offset};
  }
  {
    const MutexLock lock(gradient.mutex);
    StoredGradient stored = stored_gradient(core, gradient, Access::kRead);
    // It is freed when the update ends. One that cannot stay until then leaves as it is read.
    const bool brief = stored.stream.buffer->bytes() <= 2 * core.prefetcher.depth_bytes();
    stored.stream.next_use = brief ? update.due : tier::kNever;
    update.gradient_dtype = stored.dtype;
    update.streams[Update::kGradient] = std::move(stored.stream);
    update.coefficients =
        optim::AdamCoefficients::make(*participant.options, update.step, gradient.gradient.scale);
  }
  if (!update.rehearsal) ++state.steps;
  for (size_t i = 0; i < state.moments.size(); ++i) {
    update.streams[Update::kMoments + i] = state.moments[i];
    update.streams[Update::kMoments + i].next_use = next_step;
  }
  if (participant.options->amsgrad) {
    update.streams[Update::kVMax] = {state.v_max, sizeof(float), Access::kWrite, next_step};
  }
  return update;
}

// The state that the first of the updates need, as much as is read ahead at a time.
std::vector<tier::Extent> first_reads_of(const Core& core, std::span<const Update> updates) {
  std::vector<tier::Extent> reads;
  if (!core.store->spilling()) return reads;
  uint64_t left_bytes = core.prefetcher.depth_bytes();
  for (const Update& update : updates) {
    for (Segment segment; left_bytes > 0 && segment.end < update.elements;) {
      segment = segment_at(*core.store, update.streams, segment.end, update.elements);
      for (size_t i = Update::kMaster; i < kMaxStreams; ++i) {
        if (i == Update::kGradient || !update.streams[i].buffer) continue;
        left_bytes = minus_or_zero(left_bytes,
                                   reads.emplace_back(extent_of(update.streams[i], segment)).bytes);
      }
    }
  }
  return reads;
}

// Returns what the updates read first.
absl::StatusOr<std::vector<tier::Extent>> launch(Core& core, std::span<Participant> participants) {
  for (const Participant& participant : participants) {
    SPILLWAY_RETURN_IF_ERROR(await_earlier_updates(core, participant));
  }
  for (Participant& participant : participants) {
    participant.due = core.prefetcher.first_use(participant.weights->id);
  }
  std::ranges::stable_sort(participants, {}, &Participant::due);
  const Tick cycle = core.prefetcher.cycle();
  std::vector<Update> updates;
  updates.reserve(participants.size());
  for (const Participant& participant : participants) {
    updates.push_back(make_update(core, participant, cycle));
  }
  std::vector<tier::Extent> first_reads = first_reads_of(core, updates);
  const std::vector<Ticket> tickets = core.pipeline.submit(std::move(updates));
  for (size_t i = 0; i < tickets.size(); ++i) {
    participants[i].state->update = tickets[i];
    for (Tensor* tensor : {participants[i].weights.get(), participants[i].gradient.get()}) {
      const MutexLock lock(tensor->mutex);
      tensor->updates.push_back(tickets[i]);
      if (!tensor->is_gradient()) --tensor->leases.host_writers;
    }
  }
  return first_reads;
}

// How many of the first participants share neither weights nor state, and so may run together.
size_t count_independent(std::span<const Participant> participants) {
  absl::btree_map<std::pair<TensorId, uint64_t>, uint64_t> begin_by_end;
  absl::btree_set<const State*> states;
  for (size_t i = 0; i < participants.size(); ++i) {
    const auto& [weights, gradient, state, range, options, due] = participants[i];
    const auto next = begin_by_end.upper_bound({weights->id, range.begin});
    const bool overlaps =
        next != begin_by_end.end() && next->first.first == weights->id && next->second < range.end;
    if (overlaps || !states.insert(state.get()).second) return i;
    if (range.begin < range.end) begin_by_end[{weights->id, range.end}] = range.begin;
  }
  return participants.size();
}

// The step is about to be skipped for this one's gradient.
absl::Status announce_skip(const Core& core, const Participant& cause) {
  const std::string what =
      "the gradient of " + cause.weights->name() + " holds an infinity or a NaN";
  if (cause.state->skipped_in_a_row >= kMostSkipsInARow) {
    return absl::FailedPreconditionError(
        absl::StrCat(what, ", and the last ", kMostSkipsInARow,
                     " steps were skipped for such gradients, so this ",
                     "run learns nothing; find their source with autograd's anomaly detection"));
  }
  if (core.skipped_steps == 0) {
    notice(absl::StrCat("step ", core.steps + 1, " is skipped, because ", what,
                        ". The statistics count any further ones"));
  }
  return absl::OkStatus();
}

// Returns how many of the gradients are not finite.
absl::StatusOr<double> prepare(Core& core, std::span<const ParameterGroup> groups,
                               std::vector<Participant>& participants) {
  double non_finite = 0;
  for (const auto& [parameters, options] : groups) {
    SPILLWAY_RETURN_IF_ERROR(validate(options));
    for (const Parameter& parameter : parameters) {
      SPILLWAY_ASSIGN_OR_RETURN(auto gradient, present_gradient(core, parameter));
      if (!gradient) continue;
      SPILLWAY_ASSIGN_OR_RETURN(const bool finite, is_finite(core, *gradient));
      SPILLWAY_ASSIGN_OR_RETURN(participants.emplace_back(),
                                enlist(core, parameter, std::move(gradient), options));
      if (finite || ++non_finite > 1 || core.rehearsing) continue;
      SPILLWAY_RETURN_IF_ERROR(announce_skip(core, participants.back()));
    }
  }
  if (DeviceTier* const tier = core.device(); tier != nullptr && !participants.empty()) {
    Stalls stall;
    tier->downloader.return_loans(0, 0, stall);
    core.charge(*participants[0].gradient, stall);
    SPILLWAY_RETURN_IF_ERROR(core.fail_device(*participants[0].weights, tier->replicas.settle()));
  }
  SPILLWAY_RETURN_IF_ERROR(core.pipeline.start_workers());
  SPILLWAY_RETURN_IF_ERROR(core.store->reserve());
  return non_finite;
}

}  // namespace

absl::StatusOr<bool> step(Core& core, std::span<const ParameterGroup> groups, AddUp add_up) {
  SPILLWAY_RETURN_IF_ERROR(core.health());
  const MutexLock lock(core.step_mutex);
  std::vector<Participant> participants;
  // Every refusal comes here, while nothing has changed.
  SPILLWAY_ASSIGN_OR_RETURN(const double non_finite, add_up(prepare(core, groups, participants)));
  const bool finite = non_finite == 0 || core.rehearsing;
  if (core.rehearsing && !core.stats_before_update) {
    core.store->await_transfers();
    core.stats_before_update = core.store->stats();
  }

  core.store->limit().end_step();
  core.prefetcher.end_phase(optimizer_of(groups));
  std::vector<tier::Extent> first_reads;
  for (std::span<Participant> rest = participants; finite && !rest.empty();) {
    const size_t count = count_independent(rest);
    auto reads = launch(core, rest.first(count));
    // With some of its updates under way, the step can be neither finished nor taken back.
    if (rest.size() < participants.size()) core.pipeline.fail(reads.status());
    SPILLWAY_RETURN_IF_ERROR(reads.status());
    if (first_reads.empty()) first_reads = *std::move(reads);
    rest = rest.subspan(count);
  }
  if (!core.rehearsing) {
    core.count_step(/*skipped=*/!finite);
    for (const Participant& each : participants)
      each.state->skipped_in_a_row = finite ? 0 : each.state->skipped_in_a_row + 1;
  }
  core.prefetcher.begin_phase(first_reads);
  return finite;
}

TensorId optimizer_of(std::span<const ParameterGroup> groups) {
  for (const ParameterGroup& group : groups) {
    if (!group.parameters.empty()) return group.parameters[0].weights;
  }
  return TensorId::kNone;
}

}  // namespace spillway::engine
