#include "engine/train/step.h"

#include <absl/container/btree_map.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cmath>

#include "core/notice.h"
#include "core/status.h"

namespace spillway::engine {
namespace {

// Loss scaling that halves an absurd scale at each skip has found its level long before this.
constexpr uint64_t kMostSkipsInARow = 100;

// This also gives a gradient of zeros its buffer, so that the reservation before the step counts
// it.
absl::StatusOr<bool> is_finite(Gradients& gradients, Tensor& gradient) {
  const MutexLock lock(gradient.mutex);
  gradients.stored(gradient, Access::kRead);
  SPILLWAY_ASSIGN_OR_RETURN(const double squares, gradients.sum_of_squares(gradient));
  return std::isfinite(squares) && std::isfinite(gradient.gradient.scale);
}

// The state that the first of the updates need, as much as is read ahead at a time.
std::vector<tier::Extent> first_reads_of(const tier::TensorStore& store,
                                         std::span<const Update> updates) {
  std::vector<tier::Extent> reads;
  uint64_t left_bytes = store.spilling() ? store.read_ahead_bytes() : 0;
  for (const Update& update : updates) {
    const UpdateTarget& target = update.pass.target;
    for (Segment segment; left_bytes > 0 && segment.end < target.elements;) {
      segment = tier::segment_at(store, target.operands, segment.end, target.elements);
      for (const size_t place : UpdateTarget::kBase) {
        if (!target.operands[place].buffer) continue;
        left_bytes = minus_or_zero(
            left_bytes, reads.emplace_back(extent_of(target.operands[place], segment)).bytes);
      }
    }
  }
  return reads;
}

}  // namespace

void Stepper::report(Stats& stats) const {
  stats.steps = steps;
  stats.skipped_steps = skipped_steps;
  stats.updated_elements = updated_elements;
  logs.report(stats);
  lookahead.report(stats);
}

absl::Status Step::take(TensorPtr weights, uint64_t offset_elements, TensorPtr gradient,
                        StatePtr state, const RuleOptions& options) {
  Tensor& tensor = *weights;
  SPILLWAY_ASSIGN_OR_RETURN(const bool finite, is_finite(stepper_.gradients, *gradient));
  SPILLWAY_RETURN_IF_ERROR(stepper_.copies.await_downloads(tensor));
  SPILLWAY_ASSIGN_OR_RETURN(const Segment range,
                            check_range(tensor, tensor.elements, offset_elements, state->elements));
  if ((gradient->dtype != tensor.dtype && gradient->dtype != DType::kFloat32) ||
      gradient->elements != state->elements) {
    return absl::InvalidArgumentError(absl::StrCat(
        tensor.name(), " is trained as ", state->elements, " elements of ", to_string(tensor.dtype),
        ", but its gradient has ", gradient->elements, " of ", to_string(gradient->dtype)));
  }
  if (const auto& rule = optim::UpdateRule::of(options, state->rule->format);
      &rule != state->rule) {
    return absl::InvalidArgumentError(absl::StrCat("the state of ", tensor.name(), " was made for ",
                                                   state->rule->name, ", so ", rule.name,
                                                   " cannot step it"));
  }
  SPILLWAY_RETURN_IF_ERROR(stepper_.masters.make_trainable(tensor));
  stepper_.states.allocate(*state, state->rule->arrays_for(options));
  {
    const MutexLock lock(tensor.mutex);
    SPILLWAY_RETURN_IF_ERROR(tensor.check_unleased());
    SPILLWAY_RETURN_IF_ERROR(stepper_.store.make_writable(*tensor.values));
    if (!rehearsal_) SPILLWAY_RETURN_IF_ERROR(stepper_.masters.settle(tensor, range));
  }
  participants_.push_back(
      {std::move(weights), std::move(gradient), std::move(state), range, options});
  if (const Participant& taken = participants_.back(); with_logs_) {
    SPILLWAY_RETURN_IF_ERROR(
        stepper_.logs.end_conflicts({taken.weights.get(), taken.state.get(), target_of(taken)}));
  }
  return finite || rehearsal_ || ++non_finite_ > 1 ? absl::OkStatus()
                                                   : announce_skip(participants_.back());
}

// The step is about to be skipped for this one's gradient.
absl::Status Step::announce_skip(const Participant& cause) const {
  const std::string what =
      "the gradient of " + cause.weights->name() + " holds an infinity or a NaN";
  if (cause.state->skipped_in_a_row >= kMostSkipsInARow) {
    return absl::FailedPreconditionError(
        absl::StrCat(what, ", and the last ", kMostSkipsInARow,
                     " steps were skipped for such gradients, so this ",
                     "run learns nothing; find their source with autograd's anomaly detection"));
  }
  if (stepper_.skipped_steps == 0) {
    notice(absl::StrCat("step ", stepper_.steps + 1, " is skipped, because ", what,
                        ". The statistics count any further ones"));
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Step::prepare() {
  if (tier::DeviceTier* const device = stepper_.device.get();
      device != nullptr && !participants_.empty()) {
    Stalls stall;
    device->downloader.return_loans(0, 0, stall);
    stepper_.copies.charge(*participants_[0].gradient, stall);
    SPILLWAY_RETURN_IF_ERROR(
        device->replicas.fail(*participants_[0].weights, device->replicas.settle()));
  }
  SPILLWAY_RETURN_IF_ERROR(stepper_.pipeline.start_workers());
  SPILLWAY_RETURN_IF_ERROR(stepper_.store.reserve());
  if (with_logs_) resize_logs();
  return non_finite_;
}

// Updates that overlap would each need the other's log folded, so such a step makes no new ones.
void Step::resize_logs() const {
  const bool independent = count_independent(participants_) == participants_.size();
  std::vector<Logs::Candidate> candidates;
  for (const Participant& each : participants_) {
    if (independent)
      candidates.push_back({each.weights.get(), each.state.get(), target_of(each), each.options});
  }
  stepper_.logs.resize(candidates, rehearsal_);
}

void Step::skip() {
  stepper_.lookahead.begin_step();
  stepper_.lookahead.end_step(/*skipped=*/true);
  ++stepper_.skipped_steps;
  for (const Participant& each : participants_) ++each.state->skipped_in_a_row;
}

absl::StatusOr<std::vector<tier::Extent>> Step::commit() {
  if (!rehearsal_) stepper_.lookahead.begin_step();
  std::vector<tier::Extent> first_reads;
  for (std::span<Participant> rest = participants_; !rest.empty();) {
    const size_t count = count_independent(rest);
    auto reads = launch(rest.first(count));
    // With some of its updates under way, the step can be neither finished nor taken back.
    if (rest.size() < participants_.size()) stepper_.health.fail(reads.status()).IgnoreError();
    SPILLWAY_RETURN_IF_ERROR(reads.status());
    if (first_reads.empty()) first_reads = *std::move(reads);
    rest = rest.subspan(count);
  }
  if (rehearsal_) return first_reads;
  stepper_.lookahead.end_step(/*skipped=*/false);
  ++stepper_.steps;
  for (const Participant& each : participants_) each.state->skipped_in_a_row = 0;
  return first_reads;
}

// How many of the first participants share neither weights nor state, and so may run together.
size_t Step::count_independent(std::span<const Participant> participants) {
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

absl::StatusOr<std::vector<tier::Extent>> Step::launch(std::span<Participant> participants) const {
  for (Participant& participant : participants) {
    SPILLWAY_RETURN_IF_ERROR(await_earlier_updates(participant));
    participant.due = stepper_.schedule.first_use(participant.weights->id);
  }
  std::ranges::stable_sort(participants, {}, &Participant::due);
  std::vector<Update> updates;
  updates.reserve(participants.size());
  for (const Participant& participant : participants) updates.push_back(make_update(participant));
  std::vector<tier::Extent> first_reads = first_reads_of(stepper_.store, updates);
  // What is still needed of each update once the pipeline has it.
  struct Submitted {
    Operand weights;
    InputsPtr inputs;
    std::vector<bool> patched;
  };
  std::vector<Submitted> submitted;
  submitted.reserve(updates.size());
  for (const Update& update : updates) {
    submitted.push_back({update.pass.target.operands[UpdateTarget::kWeights], update.pass.current});
    for (const StoredPatch& patch : update.patches)
      submitted.back().patched.push_back(static_cast<bool>(patch));
  }
  const std::vector<PendingUpdatePtr> pending = stepper_.pipeline.submit(std::move(updates));
  for (size_t i = 0; i < pending.size(); ++i) {
    State& state = *participants[i].state;
    state.updates = {pending[i]};
    for (Tensor* tensor : {participants[i].weights.get(), participants[i].gradient.get()}) {
      const MutexLock lock(tensor->mutex);
      tensor->updates.push_back(pending[i]);
      if (!tensor->is_gradient()) --tensor->leases.host_writers;
    }
    const auto& [weights, inputs, patched] = submitted[i];
    if (state.log) state.log->drop_old_weights(weights, inputs, patched);
  }
  return first_reads;
}

absl::Status Step::await_earlier_updates(const Participant& participant) const {
  for (Tensor* tensor : {participant.weights.get(), participant.gradient.get()}) {
    const MutexLock lock(tensor->mutex);
    SPILLWAY_RETURN_IF_ERROR(stepper_.copies.await_updates(*tensor));
  }
  return stepper_.copies.await_updates(participant.state->updates, participant.weights->name());
}

UpdateTarget Step::target_of(const Participant& participant) const {
  using enum UpdateTarget::Place;
  Tensor& weights = *participant.weights;
  Tensor& gradient = *participant.gradient;
  const State& state = *participant.state;
  UpdateTarget target{
      .rule = state.rule, .elements = state.elements, .weight_dtype = weights.dtype};
  const Tick due = participant.due;
  const Tick next_step = due + stepper_.schedule.cycle();
  {
    const MutexLock lock(weights.mutex);
    const uint64_t offset = participant.range.begin;
    target.operands[kWeights] = {weights.values, size_of(weights.dtype), Access::kWrite, due,
                                 offset};
    target.operands[kMaster] = {weights.master, stepper_.masters.format_of(weights).bytes(),
                                Access::kWrite, next_step, offset};
  }
  {
    const MutexLock lock(gradient.mutex);
    auto [dtype, values] = stepper_.gradients.stored(gradient, Access::kRead);
    // It is freed when the update ends. One that cannot stay until then leaves as it is read.
    const bool brief = values.buffer->bytes() <= 2 * stepper_.store.read_ahead_bytes();
    values.next_use = brief ? due : tier::kNever;
    target.gradient_dtype = dtype;
    target.operands[kGradient] = std::move(values);
  }
  for (size_t i = 0; i < state.rule->arrays_for(participant.options); ++i) {
    target.operands[kState + i] =
        operand_of(state.rule->arrays[i], state.arrays[i], Access::kWrite, next_step);
  }
  return target;
}

Update Step::make_update(const Participant& participant) const {
  Tensor& weights = *participant.weights;
  State& state = *participant.state;
  optim::UpdateInputs inputs{.options = participant.options,
                             .step = state.steps + 1,
                             .seed = state.seed,
                             .has_optional_array = state.valid_arrays == state.rule->arrays.size()};
  {
    const MutexLock lock(weights.mutex);
    weights.trained = true;
    ++weights.leases.host_writers;
    stepper_.copies.drop_replicas(weights);
  }
  uint64_t added_elements = 0;
  {
    const MutexLock lock(participant.gradient->mutex);
    Gradient& gradient = participant.gradient->gradient;
    inputs.gradient_scale = gradient.scale;
    added_elements = std::exchange(gradient.added_elements, 0);
  }
  Update update{.name = weights.name(),
                .pass = {.target = target_of(participant),
                         .current = std::make_shared<optim::UpdateInputs>(inputs),
                         .rehearsal = rehearsal_},
                .log = state.log && !state.log->retired() ? state.log : nullptr,
                .due = participant.due};
  if (update.log) update.pass.log_length = update.log->length();
  // Another thread may have changed the gradient's dtype since it was taken.
  if (update.log && !update.log->serves(update.pass.target)) {
    stepper_.health
        .fail(absl::FailedPreconditionError("another thread has changed the gradient of " +
                                            update.name + " during the step"))
        .IgnoreError();
  }
  if (rehearsal_) return update;
  ++state.steps;
  state.valid_arrays = std::max(state.valid_arrays, state.rule->arrays_for(participant.options));
  stepper_.updated_elements += state.elements;
  ++inputs.step;
  inputs.has_optional_array = state.valid_arrays == state.rule->arrays.size();
  stepper_.lookahead.take(update, *participant.gradient, added_elements, inputs);
  return update;
}

}  // namespace spillway::engine
