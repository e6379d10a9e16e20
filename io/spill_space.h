// Disk space in equal slots, in one nameless file for each spill folder.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "io/queue.h"

namespace spillway::io {

struct Slot {
  uint32_t file = 0;  // an index into SpillSpace::files()
  uint32_t index = 0;
};

// Not thread-safe, except for the const functions that describe the files.
class SpillSpace {
 public:
  // Checks each folder with a real write and read. With no folders, picks the default one.
  static absl::StatusOr<std::unique_ptr<SpillSpace>> open(
      std::vector<std::filesystem::path> folders, uint64_t slot_bytes,
      std::optional<uint64_t> budget_bytes);

  // Grows the files to hold `slots` in all, so that no later write can find the disk full.
  // Over the budget or on a full disk, it changes nothing and says what is needed.
  absl::Status reserve(uint64_t slots);
  uint64_t reserved_slots() const;

  // A free slot. The caller keeps fewer than reserved_slots() taken.
  // Successive slots are spread over the files in proportion to their drives' speed.
  Slot take();
  void give_back(Slot slot);

  std::vector<FileRef> files() const;
  const std::filesystem::path& folder(size_t file) const;
};

}  // namespace spillway::io
