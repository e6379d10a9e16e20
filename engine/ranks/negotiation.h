// The negotiation with which each cycle of the exchange begins. Every rank makes an offer of what
// it wants to do, and all of them derive the same plan from those offers.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <vector>

#include "core/block_cyclic.h"
#include "spillway/collectives.h"

namespace spillway::engine {

// Tells the successive gradients of a parameter apart. The first accumulation after a gradient was
// made, cleared or zeroed starts a version.
struct Version {
  bool started() const { return starts > 0; }
  auto operator<=>(const Version&) const = default;

  uint64_t steps = 0;   // that the weights had had by then
  uint64_t starts = 0;  // since the last of those, this one included
};

// Some bytes of one array of a sharded tensor or state, counted from the start of the whole array.
struct Slice {
  // A state's arrays count up from kState.
  enum Array : uint64_t { kValues, kGradient, kMasters, kLastMasters, kState };

  uint64_t bytes() const { return end - begin; }
  BlockCyclic layout(int ranks) const { return {end, block_bytes, ranks}; }
  // What that rank has of it, and the room for that in a lane.
  uint64_t begin_at(int rank, int ranks) const { return layout(ranks).before(rank, begin); }
  uint64_t bytes_at(int rank, int ranks) const {
    return layout(ranks).size_at(rank) - begin_at(rank, ranks);
  }
  uint64_t room_at(int rank, int ranks) const { return round_up(bytes_at(rank, ranks), 8); }
  auto operator<=>(const Slice&) const = default;

  uint64_t serial = 0;  // the same on every rank
  uint64_t array = kValues;
  uint64_t begin = 0;
  uint64_t end = 0;
  uint64_t block_bytes = 0;
  // Of values that are added to a gradient. Without one they replace what is there.
  Version version;
};

// A lane is what goes from one rank to another in one exchange. This fills a lane for each owner.
class Lanes {
 public:
  Lanes(int ranks, uint64_t lane_bytes) : used_(ranks), lane_bytes_(lane_bytes) {}

  // As much of the start of `wanted` as has room. It may be empty.
  Slice take(Slice wanted);
  uint64_t used_bytes(int rank) const { return used_[rank]; }

 private:
  std::vector<uint64_t> used_;
  uint64_t lane_bytes_;
};

// The front of one rank's queues.
struct Offer {
  struct Wanted {
    Slice slice;
    // How far this rank had come when it asked: the backward passes that it had ended in the high
    // bits, and the bytes that it had asked for since in the low ones.
    uint64_t position = 0;
  };

  std::string encoded() const;
  static Offer decode(std::string_view bytes);

  uint64_t reach = 0;  // the position of its next read
  // The backward passes that it had ended since the last barrier when it filled its bucket, or by
  // now if it has none.
  uint64_t pass = 0;
  bool in_line = true;  // it will soon read too, so others wait at its reach
  // It has given up waiting for the others to do the same.
  bool reads_alone = false;
  bool sends_alone = false;
  bool leaving = false;
  std::vector<Wanted> wanted;
  std::vector<Slice> bucket;
  std::vector<uint64_t> retired;
  std::string barrier;  // what it waits at a barrier to do, if it does
  std::string failure;
};

// Ranks read in step, so that an owner fetches each block from its drive once for all of them. They
// send the buckets of a pass in step, so that the order of sums depends on no timing.
struct ExchangePlan {
  // An error ends the exchange on every rank.
  static absl::StatusOr<ExchangePlan> decide(std::span<const Offer> offers);

  std::vector<std::vector<Slice>> reads;    // for each rank, the first of those it wants
  std::vector<std::vector<Slice>> buckets;  // for each rank, its own or nothing
  bool has_reads = false;
  bool has_buckets = false;
  bool at_barrier = false;
  bool ends = false;
};

// For an error: what each of the ranks is doing.
std::string describe(std::span<const Offer> offers);

// Each rank's text, of any size.
absl::StatusOr<std::vector<std::string>> gather_texts(Collectives& collectives,
                                                      const std::string& own);

}  // namespace spillway::engine
