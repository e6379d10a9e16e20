// Disk space in equal slots, in one nameless file for each spill folder.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <algorithm>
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
// Not thread-safe.
class SpillSpace {
 public:
  // Runs a call that changes the size of a file, which can take long. A caller that guards this
  // object with a lock may release that meanwhile. Other threads may then take and give back
  // slots and use the const functions, but not resize.
  using RunSlowCall = absl::FunctionRef<void(absl::FunctionRef<void()>)>;
  static void run_here(absl::FunctionRef<void()> call) { call(); }

  // Checks each folder with a real write and read. With no folders, picks the default one.
  static absl::StatusOr<std::unique_ptr<SpillSpace>> open(
      std::vector<std::filesystem::path> folders, uint64_t slot_bytes,
      std::optional<uint64_t> budget_bytes);

  // Grows the files to hold `slots` in all, so that no later write can find the disk full.
  // Over the budget or on a full disk, it changes nothing and says what is needed.
  // Small increases take up to an eighth more than was asked, if the budget and the disk allow.
  absl::Status reserve(uint64_t slots, RunSlowCall run = &run_here);
  uint64_t reserved_slots() const { return stripes_.slots(); }
  uint64_t most_reserved_slots() const { return std::max(most_slots_, reserved_slots()); }

  // The files give up what is over the budget, unless fewer than `needed_slots` would be left or
  // that space is in use.
  absl::Status set_budget(std::optional<uint64_t> budget_bytes, uint64_t needed_slots,
                          RunSlowCall run = &run_here);
  std::optional<uint64_t> budget_bytes() const { return budget_bytes_; }

  // The files give up free slots until `slots` are left. Those that have been used before would
  // leave holes, and stay unless `thoroughly`.
  void shrink_to(uint64_t slots, bool thoroughly, RunSlowCall run = &run_here);

  // Of the drives, each counted once.
  uint64_t free_bytes() const;

  // Makes a file there with that many slots, and retires the others. Their slots can still be read.
  absl::StatusOr<FileRef> move_to(const std::filesystem::path& folder, uint64_t slots,
                                  RunSlowCall run = &run_here);
  bool is_retired(size_t file) const { return file < retired_.size(); }

  bool has_free_slot() const { return stripes_.slots_taken() < reserved_slots(); }
  // There must be a free slot.
  // Successive slots are spread over the files in proportion to their drives' speed.
  Slot take();
  void give_back(Slot slot);

  uint64_t slot_bytes() const { return slot_bytes_; }
  std::vector<FileRef> files() const;
  const std::filesystem::path& folder(size_t file) const;

 private:
  SpillSpace(std::vector<SpillFile> files, uint64_t slot_bytes,
             std::optional<uint64_t> budget_bytes);
  absl::Status grow_to(uint64_t slots, RunSlowCall run);
  uint64_t free_bytes_of(size_t file) const;
  Room find_room(const std::vector<absl::Status>& refusals) const;
  absl::Status no_room_error(uint64_t slots, const std::vector<absl::Status>& refusals) const;

  std::vector<SpillFile> retired_;  // they come first in the numbering
  std::vector<SpillFile> files_;
  const uint64_t slot_bytes_;
  std::optional<uint64_t> budget_bytes_;
  Stripes stripes_;
  uint64_t most_slots_ = 0;
};

}  // namespace spillway::io
