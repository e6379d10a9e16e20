#include "engine/train/replay.h"

#include <algorithm>
#include <cstring>

#include "optim/patch.h"

namespace spillway::engine {
namespace {

// All the updates pass over this many elements before the next ones are touched, so the state comes
// from memory only once.
constexpr size_t kReplayElements = 4096;

// The gap keeps the same element of two arrays out of the same set of the cache.
struct alignas(64) Scratch {
  std::array<std::byte, kReplayElements * sizeof(float) + 320> bytes;
};

}  // namespace

void Replay::run(const Piece& piece) const {
  using enum UpdateTarget::Place;
  static thread_local std::vector<Scratch> scratch(kBaseWeights);
  const Operands& operands = target.operands;
  const bool plain =
      entries.empty() && !rehearsal && std::ranges::none_of(UpdateTarget::kBase, [&](size_t place) {
        return operands[place].buffer && operands[place].access == Access::kRead;
      });
  const size_t length = plain || !patch.empty() ? piece.elements : kReplayElements;

  for (size_t done = 0; done < piece.elements; done += length) {
    const size_t elements = std::min(length, piece.elements - done);
    const auto stored = [&](size_t place) -> std::byte* {
      return operands[place].buffer ? piece.data[place] + operands[place].bytes_of(done) : nullptr;
    };
    const auto copy = [&](std::byte* to, size_t from) {
      if (to != stored(from)) std::memcpy(to, stored(from), operands[from].bytes_of(elements));
      return to;
    };
    // Where the array at `place` is worked on, with the values from `from` in it.
    const auto working = [&](size_t place, size_t from) -> std::byte* {
      if (!operands[from].buffer) return nullptr;
      const bool in_place =
          operands[place].buffer && operands[place].access != Access::kRead && !rehearsal;
      return copy(in_place ? stored(place) : scratch[place].bytes.data(), from);
    };

    if (copies_weights) copy(stored(kBaseWeights), kWeights);
    if (copies_gradient) copy(stored(kEntries + entries.size()), kGradient);
    optim::UpdateArrays arrays{piece.first + done, elements, target.weight_dtype,
                               target.gradient_dtype, stored(kWeights)};
    if (!patch.empty()) return optim::apply_patch(*target.rule, *current, patch, arrays);
    arrays.weight = working(kWeights, entries.empty() ? kWeights : kBaseWeights);
    arrays.master = working(kMaster, kMaster);
    for (size_t i = 0; i < arrays.state.size(); ++i)
      arrays.state[i] = working(kState + i, kState + i);
    for (size_t i = 0; i < entries.size(); ++i) {
      arrays.gradient = stored(kEntries + i);
      target.rule->update(*entries[i], arrays);
    }
    arrays.gradient = stored(kGradient);
    if (current) target.rule->update(*current, arrays);
    if (look != nullptr) (*look)(*target.rule, arrays);
  }
}

}  // namespace spillway::engine
