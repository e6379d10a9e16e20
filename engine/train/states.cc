#include "engine/train/states.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>

#include "core/status.h"
#include "engine/train/state_log.h"

namespace spillway::engine {

absl::StatusOr<Segment> range_of_arrays(const State& state, const StateSummary& summary,
                                        StateArrays arrays,
                                        std::optional<uint64_t> offset_elements) {
  const std::string subject = "the state of " + state.label->get();
  const optim::UpdateRule& given = optim::UpdateRule::of(summary.rule, summary.format);
  if (given.kind != state.rule->kind) {
    return absl::InvalidArgumentError(
        absl::StrCat(subject, " is ", state.rule->name, "'s, and was given ", given.name, "'s"));
  }
  const uint64_t elements = state.whole_elements();
  Segment range{0, elements};
  if (offset_elements && !arrays.empty()) {
    range = {*offset_elements, *offset_elements + arrays[0].size() / given.arrays[0].group_bytes};
    const auto is_edge = [&](uint64_t at) {
      return at == elements || (at < elements && at % optim::kStateAlignmentElements == 0);
    };
    if (!is_edge(range.begin) || !is_edge(range.end)) {
      return absl::OutOfRangeError(absl::StrCat(
          subject, " has ", elements, " elements in groups of ", optim::kStateAlignmentElements,
          ", and those from ", range.begin, " to ", range.end, " are not whole groups of it"));
    }
  }
  std::vector<uint64_t> wanted(given.arrays_in(summary));
  for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = given.arrays[i].bytes_of(range.size());
  if (std::ranges::equal(wanted, arrays, {}, {}, &std::span<const std::byte>::size)) return range;
  return absl::InvalidArgumentError(absl::StrCat(
      subject, " takes arrays of ", absl::StrJoin(wanted, ", "), " bytes, and was given others"));
}

StatePtr States::make(const Tensor& weights, uint64_t elements, const RuleOptions& options) {
  const Config& config = store_.settings().config;
  const optim::UpdateRule& rule = optim::UpdateRule::of(options, config.state);
  auto state = std::make_shared<State>(State{.label = weights.label,
                                             .rule = &rule,
                                             .elements = elements,
                                             .sharding = weights.sharding,
                                             .valid_arrays = rule.required_arrays()});
  allocate(*state, rule.arrays_for(options));
  const auto reserve = [&](DType dtype) {
    return std::make_unique<tier::Reservation>(store_, Role::kGradient, elements * size_of(dtype));
  };
  state->gradient_room[0] = reserve(weights.dtype);
  if (config.accumulate_in_fp32 && weights.dtype != DType::kFloat32)
    state->gradient_room[1] = reserve(DType::kFloat32);
  const MutexLock lock(mutex_);
  state->seed = next_seed_++;
  return state;
}

void States::allocate(State& state, size_t array_count) {
  for (size_t i = 0; i < array_count; ++i) {
    if (state.arrays[i]) continue;
    state.arrays[i] = store_.make_buffer(
        Role::kOptimizerState, state.rule->arrays[i].bytes_of(state.elements), state.label);
    if (state.rule->optional_starts_as_zeros)
      state.valid_arrays = std::max(state.valid_arrays, i + 1);
  }
}

void States::reset(State& state, size_t array_count) {
  const size_t allocated =
      std::ranges::count_if(state.arrays, [](const BufferPtr& each) { return each != nullptr; });
  std::fill(state.arrays.begin() + static_cast<ptrdiff_t>(array_count), state.arrays.end(),
            nullptr);
  state.valid_arrays = array_count;
  allocate(state, std::max(allocated, array_count));
}

void States::set_seed(State& state, uint64_t seed) {
  state.seed = seed;
  const MutexLock lock(mutex_);
  next_seed_ = std::max(next_seed_, seed + 1);
}

Operand States::operand_of(const State& state, size_t array, Access access) const {
  return engine::operand_of(state.rule->arrays[array], state.arrays[array], access,
                            schedule_.next_step());
}

absl::Status States::make_current(const State& state, Segment elements) const {
  const std::string name = state.label->get();
  SPILLWAY_RETURN_IF_ERROR(copies_.await_updates(state.updates, name));
  if (!state.log) return absl::OkStatus();
  const uint64_t first = state.log->range.begin;
  Stalls stall;
  const absl::Status status =
      state.log->fold({first + elements.begin, first + std::min(elements.end, state.elements)},
                      schedule_.now() + 1, stall);
  copies_.charge_state(name, stall);
  return annotate(status, "the state of " + name);
}

absl::Status States::read(const State& state, size_t array, uint64_t offset_bytes,
                          std::span<std::byte> bytes) const {
  const optim::StateArray& layout = state.rule->arrays[array];
  SPILLWAY_RETURN_IF_ERROR(make_current(
      state, {offset_bytes / layout.group_bytes * layout.group_elements,
              divide_up(offset_bytes + bytes.size(), layout.group_bytes) * layout.group_elements}));
  return copies_.scan_state(
      state.label->get(), {Operand{state.arrays[array], 1, Access::kRead, schedule_.next_step()}},
      {offset_bytes, offset_bytes + bytes.size()}, [&](const Piece& piece) {
        std::copy_n(piece.data[0], piece.elements, &bytes[piece.first - offset_bytes]);
      });
}

absl::Status States::write(State& state, const StateSummary& summary, StateArrays arrays,
                           Segment range) {
  SPILLWAY_RETURN_IF_ERROR(make_current(state));
  allocate(state, arrays.size());
  SPILLWAY_RETURN_IF_ERROR(store_.reserve());
  reset(state, arrays.size());
  state.steps = summary.steps;
  set_seed(state, summary.seed);
  if (arrays.empty()) return absl::OkStatus();

  const optim::UpdateRule& given = state.rule->in_format(summary.format);
  const size_t converted = &given == state.rule ? 0 : given.required_arrays();
  Operands operands;
  for (size_t i = 0; i < arrays.size(); ++i) operands[i] = operand_of(state, i, Access::kOverwrite);
  std::array<std::vector<std::byte>, optim::kMaxStateArrays> aligned;  // the caller's need not be
  const absl::Status status =
      copies_.scan_state(state.label->get(), operands, range, [&](const Piece& piece) {
        optim::StatePointers from{}, to{};
        for (size_t i = 0; i < arrays.size(); ++i) {
          const auto part = arrays[i].subspan(given.arrays[i].bytes_of(piece.first - range.begin),
                                              given.arrays[i].bytes_of(piece.elements));
          if (i >= converted) {
            std::ranges::copy(part, piece.data[i]);
            continue;
          }
          aligned[i].assign(part.begin(), part.end());
          from[i] = aligned[i].data();
          to[i] = piece.data[i];
        }
        if (converted > 0) state.rule->convert(piece.first, piece.elements, from, to);
      });
  // Half of one state beside half of another must never train.
  health_.fail(annotate(status, "a state was only partly written")).IgnoreError();
  return status;
}

}  // namespace spillway::engine
