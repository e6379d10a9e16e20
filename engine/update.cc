#include "engine/update.h"

#include <vector>

#include "optim/compact.h"

namespace spillway::engine {
namespace {

// A copy of the piece, which lasts until this thread's next call.
Piece copy_of(Piece piece, const Streams& streams) {
  static thread_local std::array<std::vector<std::byte>, kMaxStreams> copies;
  for (size_t i = 0; i < kMaxStreams; ++i) {
    if (!streams[i].buffer) continue;
    copies[i].assign(piece.data[i], piece.data[i] + streams[i].bytes_of(piece.elements));
    piece.data[i] = copies[i].data();
  }
  return piece;
}

}  // namespace

void Update::apply(const Piece& stored) const {
  const Piece piece = rehearsal ? copy_of(stored, streams) : stored;
  const auto& data = piece.data;
  if (format == StateFormat::kExact) {
    optim::adam_update(coefficients, {piece.elements, weight_dtype, gradient_dtype, data[kWeights],
                                      data[kMaster], data[kGradient], piece.as<float>(kMoments),
                                      piece.as<float>(kMoments + 1), piece.as<float>(kVMax)});
  } else {
    optim::compact_update(
        coefficients,
        {piece.elements, weight_dtype, gradient_dtype, data[kWeights], data[kMaster],
         data[kGradient], piece.as<uint16_t>(kMoments), piece.as<optim::Scales>(kMoments + 1),
         piece.as<float>(kVMax), optim::noise_of(seed, step, piece.first / optim::kGroupElements)});
  }
}

std::array<Stream, 2> moment_streams(StateFormat format) {
  const Stream exact{.element_bytes = sizeof(float), .access = Access::kWrite};
  if (format == StateFormat::kExact) return {exact, exact};
  return {Stream{.element_bytes = sizeof(uint16_t), .access = Access::kWrite},
          Stream{.element_bytes = sizeof(optim::Scales),
                 .access = Access::kWrite,
                 .group_elements = optim::kGroupElements}};
}

}  // namespace spillway::engine
