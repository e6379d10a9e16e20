// One parameter's Adam update: its arrays in either format, and the kernel that runs on them.
#pragma once

#include <string>

#include "engine/sweep.h"
#include "optim/adam.h"

namespace spillway::engine {

// It shares the gradient's buffer, so nothing is copied.
struct Update {
  // Exact moments are m and v. Compact ones are the codes of both, and their scales.
  enum Array : size_t { kWeights, kMaster, kGradient, kMoments, kVMax = kMoments + 2 };

  // Runs the kernel on a piece of `streams`.
  void apply(const Piece& stored) const;

  std::string name;
  Streams streams;
  uint64_t elements = 0;
  DType weight_dtype = DType::kFloat32;
  DType gradient_dtype = DType::kFloat32;
  StateFormat format = StateFormat::kExact;
  optim::AdamCoefficients coefficients;
  // With an element's index, these decide how compact state is rounded.
  uint64_t seed = 0;
  uint64_t step = 0;
  Tick due = 0;
  bool rehearsal = false;  // it moves and computes as much as ever, and changes nothing
};

// The streams of a format's moments, without their buffers.
std::array<Stream, 2> moment_streams(StateFormat format);
// The same for any array of a state: one of those, or after them amsgrad's maxima.
inline constexpr size_t kVMaxArray = 2;
inline Stream state_stream(StateFormat format, size_t array) {
  return array < kVMaxArray ? moment_streams(format)[array]
                            : Stream{.element_bytes = sizeof(float)};
}

}  // namespace spillway::engine
