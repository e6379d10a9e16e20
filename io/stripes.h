// Which file gets each slot. These are the decisions alone: no file is touched.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace spillway::io {

struct Slot {
  uint32_t file = 0;  // an index into SpillSpace::files()
  uint32_t index = 0;
};

// How many more slots there is room for.
struct Room {
  struct File {
    uint64_t slots = 0;
    size_t drive = 0;
  };
  std::vector<File> files;
  // Files on one drive share its room.
  std::vector<uint64_t> drive_slots;

  uint64_t total_slots() const;
};

class Stripes {
 public:
  // One positive weight for each file. Only their ratios matter.
  explicit Stripes(const std::vector<double>& weights);

  // Each file's size in slots once there are `slots` in all, as near to the weights as the room
  // allows. Nothing if they do not fit.
  std::optional<std::vector<uint32_t>> plan(uint64_t slots, Room room) const;
  void adopt(const std::vector<uint32_t>& plan);
  // Gives up that many free slots, first those at the files' ends that were never taken. Returns
  // the others, which become holes.
  std::vector<Slot> give_up(uint64_t count);

  uint64_t slots() const { return slots_; }
  uint64_t slots_taken() const;
  uint64_t slots_never_taken() const;
  // Its holes included.
  uint32_t slots_in(size_t file) const { return stripes_[file].slots; }

  // There must be a free slot.
  Slot take();
  void give_back(Slot slot);

 private:
  struct Stripe {
    double weight = 1;
    // Slots owed to this file by its weight, less those taken from it.
    double credit = 0;
    uint32_t slots = 0;
    uint32_t holes = 0;
    uint32_t first_unused = 0;
    std::vector<uint32_t> given_back;
  };
  std::vector<Stripe> stripes_;
  uint64_t slots_ = 0;
};

}  // namespace spillway::io
