// Bytes on a drive, and the spill slots that they take.
#pragma once

#include <memory>

#include "io/spill_space.h"

namespace spillway::tier {

// Several chunks may refer to one, and then nobody changes it or its bytes. A chunk that is about
// to change lets go of a shared backing, and gets another when it is next written.
struct Backing {
  uint32_t file = 0;
  uint64_t offset_bytes = 0;
  uint32_t bytes = 0;
  uint64_t checksum = 0;
};
using BackingPtr = std::shared_ptr<Backing>;

// Makes backings out of spill slots. A slot is free again once its last reference has gone. Not
// thread-safe, and nor is dropping a reference.
class SpillBackings {
 public:
  SpillBackings(io::SpillSpace& space, uint64_t slot_bytes)
      : space_(space), slot_bytes_(slot_bytes) {}

  BackingPtr take(uint32_t bytes) {
    const io::Slot slot = space_.take();
    return {new Backing{slot.file, slot.index * slot_bytes_, bytes}, [this, slot](Backing* gone) {
              space_.give_back(slot);
              delete gone;
            }};
  }

 private:
  io::SpillSpace& space_;
  const uint64_t slot_bytes_;
};

}  // namespace spillway::tier
