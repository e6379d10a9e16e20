// The Engine's functions that move optimizer state to and from the caller's memory.

#include <cstring>

#include "core/status.h"
#include "engine/ranks.h"
#include "engine/restore.h"
#include "engine/state.h"
#include "engine/update.h"

namespace spillway {
namespace {

absl::StatusOr<std::shared_ptr<engine::State>> settled(Engine& owner, StateId id) {
  SPILLWAY_RETURN_IF_ERROR(owner.synchronize());
  return engine::Inside::core(owner).find(id);
}

}  // namespace

absl::StatusOr<StateSummary> Engine::summarize(StateId state) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, settled(*this, state));
  return StateSummary{core_->state_format(), found->steps, found->seed, found->v_max != nullptr};
}

absl::Status Engine::read_state(StateId state, size_t array, std::span<std::byte> bytes,
                                uint64_t offset_bytes) {
  if (ranks_) return ranks_->read_state(state, array, bytes, offset_bytes);
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, settled(*this, state));
  const std::array buffers = {found->moments[0].buffer, found->moments[1].buffer, found->v_max};
  if (array >= buffers.size() || !buffers[array] || offset_bytes > buffers[array]->bytes() ||
      bytes.size() > buffers[array]->bytes() - offset_bytes) {
    return engine::no_such_array(found->label->get(), array, offset_bytes, bytes.size());
  }
  return core_->with_report(engine::read_array(*core_, buffers[array], offset_bytes, bytes));
}

absl::Status Engine::write_state(StateId state, const StateSummary& summary,
                                 std::span<const std::span<const std::byte>> arrays) {
  if (ranks_) return ranks_->write_state(state, summary, arrays);
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, settled(*this, state));
  SPILLWAY_RETURN_IF_ERROR(
      engine::check_arrays(found->label->get(), found->elements, summary, arrays));
  if (summary.amsgrad || found->v_max) engine::make_v_max(*core_, *found);
  SPILLWAY_RETURN_IF_ERROR(reserve());

  found->steps = summary.steps;
  core_->registry.retire_seed(found->seed = summary.seed);
  engine::Converter converter(*core_, *found);
  for (size_t i = 0; i < arrays.size(); ++i) {
    std::span<const std::byte> rest = arrays[i];
    const auto take = [&](std::span<std::byte> piece) {
      std::memcpy(piece.data(), rest.data(), piece.size());
      rest = rest.subspan(piece.size());
    };
    const absl::Status status = i == engine::kVMaxArray
                                    ? engine::load_array(*core_, found->v_max, take)
                                : summary.format != core_->state_format()
                                    ? converter.take(i, take)
                                    : engine::load_array(*core_, found->moments[i].buffer, take);
    // Half of one state beside half of another must never train.
    core_->pipeline.fail(annotate(status, "a state was only partly written"));
    SPILLWAY_RETURN_IF_ERROR(core_->with_report(status));
  }
  return absl::OkStatus();
}

absl::Status Engine::write_masters(TensorId weights, std::span<const float> masters,
                                   uint64_t offset_elements) {
  if (is_shared(weights)) return ranks_->write_masters(weights, masters, offset_elements);
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find_on_host(weights));
  SPILLWAY_ASSIGN_OR_RETURN(const auto range,
                            engine::check_range(*found, offset_elements, masters.size()));
  SPILLWAY_RETURN_IF_ERROR(engine::make_trainable(*core_, *found));
  return core_->with_report(engine::write_masters(*core_, *found, range, masters.data()));
}

}  // namespace spillway
