// Disk space in equal slots, in one nameless file for each spill folder.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "io/queue.h"
#include "io/spill_file.h"
#include "io/stripes.h"

namespace spillway::io {

// A slot starts at `index * slot_bytes` in its file.
// Not thread-safe, except for the const functions that describe the files.
class SpillSpace {
 public:
  // Checks each folder with a real write and read. With no folders, picks the default one.
  static absl::StatusOr<std::unique_ptr<SpillSpace>> open(
      std::vector<std::filesystem::path> folders, uint64_t slot_bytes,
      std::optional<uint64_t> budget_bytes);

  // Grows the files to hold `slots` in all, so that no later write can find the disk full.
  // Over the budget or on a full disk, it changes nothing and says what is needed.
  // Small increases take up to an eighth more than was asked, if the budget and the disk allow.
  absl::Status reserve(uint64_t slots);
  uint64_t reserved_slots() const { return stripes_.slots(); }

  // A free slot. The caller keeps fewer than reserved_slots() taken.
  // Successive slots are spread over the files in proportion to their drives' speed.
  Slot take() { return stripes_.take(); }
  void give_back(Slot slot) { stripes_.give_back(slot); }

  std::vector<FileRef> files() const;
  const std::filesystem::path& folder(size_t file) const { return files_[file].folder(); }

 private:
  SpillSpace(std::vector<SpillFile> files, uint64_t slot_bytes,
             std::optional<uint64_t> budget_bytes);
  absl::Status grow_to(uint64_t slots);
  Room find_room(const std::vector<absl::Status>& refusals) const;
  absl::Status no_room_error(uint64_t slots, const std::vector<absl::Status>& refusals) const;

  std::vector<SpillFile> files_;
  const uint64_t slot_bytes_;
  const std::optional<uint64_t> budget_bytes_;
  Stripes stripes_;
};

}  // namespace spillway::io
