// Puts the arrays of a checkpoint into the store, in its state format.
#pragma once

#include "engine/checkpoint_parts.h"

namespace spillway::engine {

inline StateFormat other_than(StateFormat format) {
  return format == StateFormat::kExact ? StateFormat::kCompact : StateFormat::kExact;
}

// Its waits count as those of a checkpoint.
absl::Status sweep_state(Core& core, const Streams& streams, Segment range, Visit visit);

// The weights come before their masters, and clear those that the checkpoint lacks.
absl::Status load_values(Core& core, const PartTensor& each, bool has_masters, checkpoint::Tap tap);
absl::Status load_masters(Core& core, const PartTensor& each, bool converts, checkpoint::Tap tap);
// One of a state's, as it is.
absl::Status load_array(Core& core, const BufferPtr& buffer, checkpoint::Tap tap);
absl::Status read_array(Core& core, const BufferPtr& buffer, uint64_t offset_bytes,
                        std::span<std::byte> bytes);

// A state's two arrays lie apart in the file, so those of the other format wait in the store.
class Converter {
 public:
  Converter(Core& core, State& state)
      : core_(core), state_(state), saved_(moment_streams(other_than(core.state_format()))) {}

  absl::Status take(size_t array, checkpoint::Tap tap);

 private:
  absl::Status convert();

  Core& core_;
  State& state_;
  std::array<Stream, 2> saved_;
};

}  // namespace spillway::engine
