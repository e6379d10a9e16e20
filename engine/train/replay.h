// One pass over a segment of a parameter: the updates that its log holds, and then a new one.
#pragma once

#include <absl/container/inlined_vector.h>

#include "engine/tensors/state.h"
#include "engine/train/log_length.h"

namespace spillway::engine {

// The arrays that an update changes, and what they hold.
struct UpdateTarget {
  // The places among the operands. The rule's arrays follow from kState on, and the gradients of a
  // log's entries from kEntries on.
  enum Place : size_t {
    kWeights,
    kMaster,
    kGradient,
    kState,
    kBaseWeights = kState + optim::kMaxStateArrays,
    kEntries
  };
  static_assert(kEntries + kMaxLogLength - 1 <= tier::kMaxOperands);
  static constexpr std::array<size_t, 4> kBase = {kMaster, kState, kState + 1, kState + 2};

  const optim::UpdateRule* rule = nullptr;
  uint64_t elements = 0;
  DType weight_dtype = DType::kFloat32;
  DType gradient_dtype = DType::kFloat32;
  Operands operands;
};

using InputsPtr = std::shared_ptr<const optim::UpdateInputs>;
using LogEntries = absl::InlinedVector<InputsPtr, 1>;

// The master and the state change in place if their operands are written. Otherwise the pass works
// on copies that stay in the core's cache, and only the weights show its result.
struct Replay {
  // It sees a few thousand elements at a time, as the entries leave them.
  using Look = absl::FunctionRef<void(const optim::UpdateRule&, const optim::UpdateArrays&)>;

  void run(const Piece& piece) const;

  UpdateTarget target;
  // These come first, and start from the base's weights.
  LogEntries entries;
  InputsPtr current;  // null if there is no new update
  const Look* look = nullptr;
  // If it is not empty, it makes the new weights from the old ones, and no state is needed.
  std::span<const std::byte> patch;
  // What the log had when the update was made. A snapshot of that time has no room for more
  // entries.
  int log_length = 1;
  // Before anything changes, the weights are copied to the base and the gradient to a new entry.
  bool copies_weights = false;
  bool copies_gradient = false;
  bool rehearsal = false;  // it moves and computes as much as ever, and changes nothing
};

}  // namespace spillway::engine
