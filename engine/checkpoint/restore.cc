#include "engine/checkpoint/restore.h"

#include <algorithm>

#include "core/status.h"

namespace spillway::engine {
namespace {

using checkpoint::Tap;

absl::Status fill(const PartEngine& engine, const Operand& operand, Segment range, Tap tap) {
  return engine.copies.scan_state(kCheckpointName, {operand}, range, [&](const Piece& piece) {
    tap({piece.data[0], operand.bytes_of(piece.elements)});
  });
}

}  // namespace

absl::Status load_values(const PartEngine& engine, const PartTensor& each, bool has_masters,
                         Tap tap) {
  Tensor& tensor = *each.tensor;
  const MutexLock lock(tensor.mutex);
  engine.copies.drop_replicas(tensor);
  SPILLWAY_RETURN_IF_ERROR(engine.masters.settle(tensor, each.range));
  SPILLWAY_RETURN_IF_ERROR(
      fill(engine, engine.copies.values_of(tensor, Access::kOverwrite), each.range, tap));
  if (has_masters || !tensor.trained || !tensor.master) return absl::OkStatus();
  return fill(engine, engine.masters.operand_of(tensor, Access::kOverwrite), each.range,
              [](std::span<std::byte> bytes) { std::ranges::fill(bytes, std::byte{}); });
}

absl::Status load_masters(const PartEngine& engine, const PartTensor& each,
                          const optim::MasterFormat& saved, Tap tap) {
  Tensor& tensor = *each.tensor;
  const MutexLock lock(tensor.mutex);
  tensor.trained = true;
  const optim::MasterFormat own = engine.masters.format_of(tensor);
  const Operand masters = engine.masters.operand_of(tensor, Access::kOverwrite);
  if (saved.bytes() == own.bytes()) return fill(engine, masters, each.range, tap);
  std::vector<std::byte> bytes;
  return engine.copies.scan_state(kCheckpointName, {masters}, each.range, [&](const Piece& piece) {
    bytes.resize(piece.elements * saved.bytes());
    tap(bytes);
    own.convert(bytes.data(), piece.data[0], piece.elements);
  });
}

absl::Status load_array(const PartEngine& engine, const State& state, size_t array, Tap tap) {
  return fill(engine, engine.states.operand_of(state, array, Access::kOverwrite),
              {0, state.elements}, tap);
}

absl::Status Converter::take(size_t array, Tap tap) {
  const optim::UpdateRule& rule = *state_.rule;
  const optim::StateArray& saved = rule.in_other_format().arrays[array];
  operands_[array] =
      operand_of(saved,
                 engine_.store.make_buffer(Role::kOptimizerState, saved.bytes_of(state_.elements),
                                           state_.label),
                 Access::kOverwrite, engine_.schedule.now());
  SPILLWAY_RETURN_IF_ERROR(fill(engine_, operands_[array], {0, state_.elements}, tap));
  operands_[array].access = Access::kRead;
  operands_[optim::kMaxStateArrays + array] =
      engine_.states.operand_of(state_, array, Access::kOverwrite);
  if (++taken_ < rule.required_arrays()) return absl::OkStatus();

  return engine_.copies.scan_state(kCheckpointName, std::exchange(operands_, {}),
                                   {0, state_.elements}, [&](const Piece& piece) {
                                     optim::StatePointers from{}, to{};
                                     std::copy_n(piece.data.begin(), from.size(), from.begin());
                                     std::copy_n(&piece.data[from.size()], to.size(), to.begin());
                                     rule.convert(piece.first, piece.elements, from, to);
                                   });
}

}  // namespace spillway::engine
