// Predicts the order of uses from the order seen before. Not thread-safe.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <optional>
#include <vector>

#include "tier/host/chunk.h"

namespace spillway::engine {

using tier::Tick;

// Time is cut into phases by optimizer steps, and advances one tick with each use. A phase is
// expected to repeat the one that last followed the same optimizer. A cursor follows that record.
// On a surprise it jumps to where the same uses last occurred, which may be earlier in the present
// phase: that is how loops with no step, such as evaluation, are followed.
class UseOrder {
 public:
  using Symbol = uint64_t;
  // With more than this, what is known about them is forgotten now and then.
  static constexpr size_t kMaxOptimizers = 16;

  Tick now() const { return now_; }
  // True if it was the use that `upcoming(0)` named.
  bool use(Symbol symbol);
  void end_phase(uint64_t optimizer);

  // The use after `ahead` others. Nothing beyond the phase or the loop, or while it is unsure.
  std::optional<Symbol> upcoming(size_t ahead) const;
  // How many more uses the phase is expected to have, if that is known.
  std::optional<size_t> uses_left() const {
    return sure_ && expected_ > 0 && cursor_ <= expected_ ? std::optional(expected_ - cursor_)
                                                          : std::nullopt;
  }
  // The optimizer whose step began this phase.
  std::optional<uint64_t> optimizer() const { return optimizer_; }
  // When the latest use will be repeated. If not in this phase, when `then` is used in the next.
  Tick next_use(Symbol then) const;
  // When `symbol` is first used in a phase that starts now.
  Tick first_use(Symbol symbol) const;
  // About how long it is from one step of an optimizer to its next.
  Tick cycle() const;

 private:
  static constexpr size_t kNowhere = SIZE_MAX;

  struct Event {
    Symbol symbol;
    size_t next = kNowhere;  // the next event with this symbol
  };
  struct Occurrences {
    size_t first;
    size_t last;
  };
  struct Record {
    std::vector<Symbol> symbols;
    bool doubted = false;
  };

  void append(Symbol symbol);
  void restart(const std::vector<Symbol>& expected);
  size_t search(Symbol symbol);
  std::vector<Symbol> symbols(size_t begin, size_t end) const;

  Tick now_ = 0;
  // The expected phase, then the present one so far.
  std::vector<Event> history_;
  size_t expected_ = 0;
  absl::flat_hash_map<Symbol, Occurrences> occurrences_;
  absl::flat_hash_map<std::pair<Symbol, Symbol>, size_t> last_pair_;

  size_t cursor_ = 0;          // the event that should come next
  size_t matched_ = kNowhere;  // the event that the latest use repeats
  bool sure_ = true;

  absl::flat_hash_map<uint64_t, Record> records_;
  std::optional<uint64_t> optimizer_;
};

}  // namespace spillway::engine
