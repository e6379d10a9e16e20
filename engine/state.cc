#include "engine/state.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>

#include "core/status.h"
#include "optim/compact.h"

namespace spillway::engine {

absl::Status check_trainable(const Tensor& weights) {
  if (weights.dtype != DType::kByte && !weights.is_gradient()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      weights.name(), " is a ", to_string(weights.role), " of dtype ", to_string(weights.dtype),
      "; only weights of fp32, bf16 or fp16 can be trained"));
}

absl::Status make_trainable(Core& core, Tensor& weights) {
  SPILLWAY_RETURN_IF_ERROR(check_trainable(weights));
  const MutexLock lock(weights.mutex);
  if (const size_t width = optim::master_bytes(weights.dtype, core.state_format());
      width > 0 && !weights.master) {
    weights.master =
        core.store->make_buffer(Role::kOptimizerState, weights.elements * width, weights.label);
    if (weights.dtype == DType::kBFloat16) core.announce_copy(weights.bytes());
  }
  return absl::OkStatus();
}

void make_v_max(Core& core, State& state) {
  state.v_max =
      core.store->make_buffer(Role::kOptimizerState, state.elements * sizeof(float), state.label);
}

absl::StatusOr<std::shared_ptr<Tensor>> find_trainable(Core& core, TensorId id, uint64_t elements) {
  SPILLWAY_ASSIGN_OR_RETURN(auto weights, core.find(id));
  if (elements > weights->elements) {
    return absl::OutOfRangeError(absl::StrCat(weights->name(), " has ", weights->elements,
                                              " elements, fewer than ", elements));
  }
  SPILLWAY_RETURN_IF_ERROR(make_trainable(core, *weights));
  return weights;
}

absl::StatusOr<StateId> add_state(Core& core, TensorId weights, uint64_t elements, bool amsgrad) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto owner, find_trainable(core, weights, elements));
  tier::TensorStore& store = *core.store;
  auto state = std::make_shared<State>();
  *state = {
      .label = owner->label, .elements = elements, .moments = moment_streams(core.state_format())};
  for (Stream& stream : state->moments) {
    stream.buffer =
        store.make_buffer(Role::kOptimizerState, stream.bytes_of(elements), owner->label);
  }
  if (amsgrad) make_v_max(core, *state);
  const auto announce = [&](DType dtype) {
    return std::make_unique<tier::Announcement>(store, Role::kGradient, elements * size_of(dtype));
  };
  state->gradient_room[0] = announce(owner->dtype);
  if (store.settings().config.accumulate_in_fp32 && owner->dtype != DType::kFloat32)
    state->gradient_room[1] = announce(DType::kFloat32);
  return core.registry.add(std::move(state));
}

void remove_state(Core& core, StateId state) {
  if (!core.forked()) core.registry.remove(state);
}

absl::StatusOr<Segment> range_of_arrays(const std::string& name, uint64_t elements,
                                        const StateSummary& summary,
                                        std::span<const std::span<const std::byte>> arrays,
                                        std::optional<uint64_t> offset_elements) {
  Segment range{0, elements};
  if (offset_elements && !arrays.empty()) {
    const uint64_t count = arrays[0].size() / state_stream(summary.format, 0).element_bytes;
    range = {*offset_elements, *offset_elements + count};
    const auto is_edge = [&](uint64_t at) {
      return at % optim::kGroupElements == 0 || at == elements;
    };
    if (range.begin > elements || range.end > elements || !is_edge(range.begin) ||
        !is_edge(range.end)) {
      return absl::OutOfRangeError(absl::StrCat("the state of ", name, " has ", elements,
                                                " elements in groups of ", optim::kGroupElements,
                                                ", and those from ", range.begin, " to ", range.end,
                                                " are not whole groups of it"));
    }
  }
  std::vector<uint64_t> wanted(kVMaxArray + (summary.amsgrad ? 1 : 0));
  for (size_t i = 0; i < wanted.size(); ++i) {
    wanted[i] = state_stream(summary.format, i).bytes_of(range.end - range.begin);
  }
  if (std::ranges::equal(wanted, arrays, {}, {}, &std::span<const std::byte>::size)) return range;
  return absl::InvalidArgumentError(absl::StrCat("the state of ", name, " takes arrays of ",
                                                 absl::StrJoin(wanted, ", "),
                                                 " bytes, and was given others"));
}

absl::Status no_such_array(const std::string& name, size_t array, uint64_t offset_bytes,
                           size_t bytes) {
  return absl::OutOfRangeError(absl::StrCat("the state of ", name, " has no ", bytes, " bytes at ",
                                            offset_bytes, " of an array ", array));
}

}  // namespace spillway::engine
