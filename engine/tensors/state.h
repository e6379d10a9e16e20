// What the engine knows of a parameter's optimizer state.
#pragma once

#include "engine/tensors/tensor.h"
#include "optim/update_rule.h"

namespace spillway::engine {

// Whoever changes it holds the engine's turn.
struct State {
  StateSummary summary() const { return rule->summarize(steps, seed, valid_arrays); }
  // Of the parameter, where `elements` may be those of a shard.
  uint64_t whole_elements() const { return sharding ? sharding->size : elements; }

  NamePtr label;
  const optim::UpdateRule* rule = nullptr;
  uint64_t elements = 0;
  std::optional<BlockCyclic> sharding;  // as for a tensor
  uint64_t seed = 0;  // its number among the engine's states, which no placement changes
  // In the rule's order. The optional one may be null, or exist and not be valid yet.
  std::array<BufferPtr, optim::kMaxStateArrays> arrays;
  size_t valid_arrays = 0;
  uint64_t steps = 0;
  uint64_t skipped_in_a_row = 0;
  std::vector<PendingUpdatePtr> updates;  // as for a tensor
  // Null if the arrays are always current.
  LogPtr log;
  uint64_t next_log_step = 0;  // it gets no log before that
  // The buffers of its gradient, for which room is reserved.
  std::array<std::unique_ptr<tier::Reservation>, 2> gradient_room;
};
using StatePtr = std::shared_ptr<State>;

inline Operand operand_of(const optim::StateArray& array, BufferPtr buffer, Access access,
                          Tick next_use) {
  return {std::move(buffer), array.group_bytes, access, next_use, 0, array.group_elements};
}

}  // namespace spillway::engine
