// The functions of spillway/engine.h that move masters and optimizer state to and from the caller.

#include <absl/strings/str_cat.h>

#include "core/status.h"
#include "engine/components.h"

namespace spillway {
namespace {

using engine::StateAccessPtr, engine::StateArrays;

absl::Status write_arrays(engine::Components& components, StateId id, const StateSummary& summary,
                          StateArrays arrays, std::optional<uint64_t> offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, components.turns.take());
  SPILLWAY_ASSIGN_OR_RETURN(const StateAccessPtr found, components.registry.find(id));
  return components.with_report(found->write(summary, arrays, offset_elements));
}

absl::Status read_masters_as_of(engine::Components& components, TensorId weights,
                                engine::MastersAsOf moment, std::span<float> masters,
                                uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, components.registry.find(weights));
  SPILLWAY_ASSIGN_OR_RETURN(const auto range, found->check_range(offset_elements, masters.size()));
  return components.with_report(found->read_masters(range, moment, masters.data()));
}

}  // namespace

absl::StatusOr<StateSummary> Engine::summarize(StateId state) {
  SPILLWAY_ASSIGN_OR_RETURN(const StateAccessPtr found, components_->registry.find(state));
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, components_->turns.take());
  return found->state->summary();
}

absl::Status Engine::read_state(StateId state, size_t array, std::span<std::byte> bytes,
                                uint64_t offset_bytes) {
  SPILLWAY_ASSIGN_OR_RETURN(const StateAccessPtr found, components_->registry.find(state));
  SPILLWAY_ASSIGN_OR_RETURN(const auto turn, components_->turns.take());
  const engine::State& own = *found->state;
  const uint64_t size =
      array < own.valid_arrays ? own.rule->arrays[array].bytes_of(own.whole_elements()) : 0;
  if (array >= own.valid_arrays || offset_bytes > size || bytes.size() > size - offset_bytes) {
    return absl::OutOfRangeError(absl::StrCat("the state of ", own.label->get(), " has no ",
                                              bytes.size(), " bytes at ", offset_bytes,
                                              " of an array ", array));
  }
  return components_->with_report(found->read(array, offset_bytes, bytes));
}

absl::Status Engine::read_moments(StateId state, size_t array, std::span<float> values,
                                  uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const StateAccessPtr found, components_->registry.find(state));
  const optim::UpdateRule& rule = *found->state->rule;
  if (rule.format == StateFormat::kExact || array >= rule.required_arrays())
    return read_state(state, array, std::as_writable_bytes(values),
                      offset_elements * sizeof(float));

  // It converts all the required arrays, from the start of a group.
  const uint64_t skipped = offset_elements % optim::kStateAlignmentElements;
  const uint64_t first = offset_elements - skipped;
  const size_t elements = skipped + values.size();
  std::array<std::vector<std::byte>, optim::kMaxStateArrays> stored;
  std::array<std::vector<float>, optim::kMaxStateArrays> exact;
  optim::StatePointers from{}, to{};
  for (size_t i = 0; i < rule.required_arrays(); ++i) {
    stored[i].resize(rule.arrays[i].bytes_of(elements));
    SPILLWAY_RETURN_IF_ERROR(read_state(state, i, stored[i], rule.arrays[i].bytes_of(first)));
    exact[i].resize(elements);
    from[i] = stored[i].data();
    to[i] = exact[i].data();
  }
  rule.in_format(StateFormat::kExact).convert(first, elements, from, to);
  std::ranges::copy(std::span(exact[array]).subspan(skipped), values.begin());
  return absl::OkStatus();
}

absl::Status Engine::write_state(StateId state, const StateSummary& summary, StateArrays arrays) {
  return write_arrays(*components_, state, summary, arrays, std::nullopt);
}

absl::Status Engine::write_state(StateId state, const StateSummary& summary, StateArrays arrays,
                                 uint64_t offset_elements) {
  return write_arrays(*components_, state, summary, arrays, offset_elements);
}

absl::Status Engine::read_masters(TensorId weights, std::span<float> masters,
                                  uint64_t offset_elements) {
  return read_masters_as_of(*components_, weights, engine::MastersAsOf::kNow, masters,
                            offset_elements);
}

absl::Status Engine::read_last_masters(TensorId weights, std::span<float> masters,
                                       uint64_t offset_elements) {
  return read_masters_as_of(*components_, weights, engine::MastersAsOf::kLastStep, masters,
                            offset_elements);
}

absl::Status Engine::write_masters(TensorId weights, std::span<const float> masters,
                                   uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, components_->registry.find(weights));
  SPILLWAY_ASSIGN_OR_RETURN(const auto range, found->check_range(offset_elements, masters.size()));
  return components_->with_report(found->write_masters(range, masters.data()));
}

}  // namespace spillway
