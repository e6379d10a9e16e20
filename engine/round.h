// What ranks tell each other before each exchange, and what they all conclude from that.
#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <vector>

#include "core/spread.h"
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

// Bytes of one array of something that the ranks share.
struct Slice {
  // A state's arrays count up from kState.
  enum Array : uint64_t { kValues, kGradient, kMasters, kLastMasters, kState };

  uint64_t bytes() const { return end - begin; }
  Spread spread(int ranks) const { return {end, block_bytes, ranks}; }
  // What that rank has of it, and the room for that in a lane.
  uint64_t begin_at(int rank, int ranks) const { return spread(ranks).before(rank, begin); }
  uint64_t bytes_at(int rank, int ranks) const {
    return spread(ranks).size_at(rank) - begin_at(rank, ranks);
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

struct Offer {
  struct Wanted {
    Slice slice;
    // The passes that this rank had ended, and then the bytes that it had asked for in this one.
    uint64_t position = 0;
  };
  struct State {
    uint64_t reach = 0;  // the next position
    // The backward passes that it had ended since the last meeting when it filled its bucket, or by
    // now if it has none.
    uint64_t pass = 0;
    bool in_line = true;  // others should not read beyond its reach
    // It has given up waiting for the others to do the same.
    bool reads_alone = false;
    bool sends_alone = false;
    bool leaving = false;
  };

  std::string encoded() const;
  static Offer decode(std::string_view bytes);

  State state;
  std::vector<Wanted> wanted;
  std::vector<Slice> bucket;
  std::vector<uint64_t> retired;
  std::string meeting;  // what it has come to do with all ranks, if anything
  std::string failure;
};

// Ranks read in step, so that an owner fetches each block from its drive once for all of them. They
// send the buckets of a pass in step, so that the order of sums depends on no timing.
struct Round {
  // An error ends the exchange on every rank.
  static absl::StatusOr<Round> decide(std::span<const Offer> offers);

  std::vector<std::vector<Slice>> reads;    // for each rank, the first of those it wants
  std::vector<std::vector<Slice>> buckets;  // for each rank, its own or nothing
  bool has_reads = false;
  bool has_buckets = false;
  bool meets = false;
  bool ends = false;
};

// For an error: what each of the ranks is doing.
std::string describe(std::span<const Offer> offers);

// Each rank's text, of any size.
absl::StatusOr<std::vector<std::string>> gather_texts(Collectives& collectives,
                                                      const std::string& own);

// A rank's result as a note, and the notes of all as their results or the first error among them.
std::string note_of(const absl::StatusOr<std::string>& result);
absl::StatusOr<std::vector<std::string>> results_of(std::vector<std::string> notes);

}  // namespace spillway::engine
