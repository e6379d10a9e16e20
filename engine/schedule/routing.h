// Follows how often each part of a tensor is chosen, as a router chooses experts. Not thread-safe.
#pragma once

#include <vector>

#include "tier/host/chunk.h"

namespace spillway::engine {

using tier::Tick;

// A visit is one use of the tensor by a pass, which reads the parts that it chose in their order.
// When the next visit comes is known from the record of uses, and which parts it chooses is not.
class Routing {
 public:
  Routing(uint64_t bytes_of_part, uint64_t count) : part_bytes(bytes_of_part), chosen_(count) {}

  bool is_within_a_part(uint64_t offset_bytes, uint64_t bytes) const {
    return bytes > 0 && offset_bytes % part_bytes + bytes <= part_bytes;
  }
  bool is_visited() const { return is_visited_; }
  // Whether a use at that place goes on from the last one.
  bool follows(uint64_t offset_bytes) const { return offset_bytes > last_offset_bytes_; }

  void begin_visit(Tick now);
  // Returns the part.
  size_t note_use(uint64_t offset_bytes);
  void end_visit() { is_visited_ = false; }

  // About when that part is next needed, if the next visit is at that time.
  Tick next_use(size_t part, Tick next_visit) const;
  // Those that have ever been chosen, from the rarest on.
  std::vector<size_t> chosen_parts() const;

  const uint64_t part_bytes;

 private:
  struct Chosen {
    double visits = 0;
    uint64_t last_visit = 0;
  };

  // Older visits count for less, in this and in `chosen_`.
  double visits_ = 0;
  std::vector<Chosen> chosen_;
  uint64_t serial_ = 0;
  Tick last_visit_ = 0;
  double ticks_between_ = 1;
  uint64_t last_offset_bytes_ = 0;
  bool is_visited_ = false;
};

}  // namespace spillway::engine
