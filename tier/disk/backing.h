// Bytes on a drive: in a spill slot, or in the source files that they were loaded from.
#pragma once

#include <memory>
#include <optional>

#include "io/spill_space.h"
#include "spillway/source_file.h"

namespace spillway::tier {

// Elements of a source file, and their place in a buffer or a chunk.
struct SourceRun {
  uint64_t bytes() const { return range.elements * width; }

  FileRange range;
  uint64_t at_bytes = 0;
  // Of an element in memory. `convert` is null if it is stored in the same way.
  uint64_t width = 1;
  void (*convert)(const std::byte* stored, std::span<std::byte> out) = nullptr;
};
using SourceRuns = std::vector<SourceRun>;

// Several chunks may refer to one, and then nobody changes it or its bytes. A chunk that is about
// to change lets go of a shared backing, and gets another when it is next written.
struct Backing {
  uint32_t file = 0;
  uint64_t offset_bytes = 0;
  uint32_t bytes = 0;
  std::optional<uint64_t> checksum;
  // Null for a spill slot. Source files are never written, and their first read gives the checksum.
  std::shared_ptr<const SourceRuns> runs;
};
using BackingPtr = std::shared_ptr<Backing>;

// Makes a backing out of a free spill slot, which is free again once its last reference has gone.
// Not thread-safe, and nor is dropping a reference.
inline BackingPtr take_backing(io::SpillSpace& space, uint32_t bytes) {
  const io::Slot slot = space.take();
  const auto give_back = [&space, slot](Backing* gone) {
    space.give_back(slot);
    delete gone;
  };
  return {new Backing{slot.file, slot.index * space.slot_bytes(), bytes}, give_back};
}

}  // namespace spillway::tier
