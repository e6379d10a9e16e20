// Moves the bytes of a round between the ranks. One thread uses it.
#pragma once

#include "engine/shares.h"

namespace spillway::engine {

// Slices that go to their owners together.
class Bucket {
 public:
  Bucket(int ranks, uint64_t lane_bytes);

  // Takes as much of the start of the slice as has room, and returns how many bytes that is.
  uint64_t add(const Slice& slice, const std::byte* bytes);
  void clear();

  const std::vector<Slice>& slices() const { return slices_; }
  std::span<const std::byte> lane(int rank) const {
    return std::span(memory_).subspan(rank * lane_bytes_, lanes_.used_bytes(rank));
  }

  uint64_t pass = 0;

 private:
  int ranks_;
  uint64_t lane_bytes_;
  Lanes lanes_;
  std::vector<Slice> slices_;
  std::vector<std::byte> memory_;
};

// Copies the bytes of an array from that offset on.
using Fill = absl::FunctionRef<void(uint64_t offset_bytes, std::span<std::byte>)>;

// An error of the collectives is returned. One of this rank's shares is kept in `fault`, since the
// others are still to hear of it.
class Courier {
 public:
  Courier(Collectives& collectives, Shares& shares, uint64_t lane_bytes);

  // An all-gather of each slice that all ranks read. `deliver` gets this rank's, in order, unless
  // an owner has failed.
  absl::Status gather(const Round& round, absl::FunctionRef<void(const Slice&, Fill)> deliver);
  // A reduce-scatter of each slice that all ranks send. `own` is null if this one sends none.
  absl::Status scatter(const Round& round, const Bucket* own);

  absl::Status fault;
  std::atomic<uint64_t> sent_bytes = 0;
  std::atomic<uint64_t> received_bytes = 0;

 private:
  // Starts a lane of `sent_`, and returns its room.
  std::span<std::byte> begin_lane(uint64_t bytes);
  // Sets `lanes_` to what each rank has sent, of which the sizes are given.
  absl::Status swap_lanes(std::vector<uint64_t> bytes);
  uint64_t room_at(int owner, std::span<const Slice> slices) const;

  Collectives& collectives_;
  Shares& shares_;
  const int rank_ = collectives_.rank();
  const int ranks_ = collectives_.ranks();
  std::vector<std::byte> sent_;
  std::vector<std::byte> received_;
  std::vector<uint64_t> sent_sizes_;
  uint64_t sent_end_ = 0;
  std::vector<const std::byte*> lanes_;
  bool all_sound_ = true;
};

}  // namespace spillway::engine
