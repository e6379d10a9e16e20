// Puts the arrays of a checkpoint into the store, in its state format.
#pragma once

#include "engine/checkpoint/parts.h"

namespace spillway::engine {

// The weights come before their masters, and clear those that the checkpoint lacks.
absl::Status load_values(const PartEngine& engine, const PartTensor& each, bool has_masters,
                         checkpoint::Tap tap);
absl::Status load_masters(const PartEngine& engine, const PartTensor& each,
                          const optim::MasterFormat& saved, checkpoint::Tap tap);
// For an array that needs no conversion.
absl::Status load_array(const PartEngine& engine, const State& state, size_t array,
                        checkpoint::Tap tap);

// Loads a state from the other format. Its arrays lie apart in the file, so they wait in the store
// until the last of them has come.
class Converter {
 public:
  Converter(const PartEngine& engine, const State& state) : engine_(engine), state_(state) {}

  absl::Status take(size_t array, checkpoint::Tap tap);

 private:
  const PartEngine& engine_;
  const State& state_;
  Operands operands_;  // the saved arrays, and from kMaxStateArrays on the state's own
  size_t taken_ = 0;
};

}  // namespace spillway::engine
