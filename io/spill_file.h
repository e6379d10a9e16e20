// One nameless, preallocated file in a spill folder.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <optional>

#include "io/nameless_file.h"
#include "io/queue.h"

namespace spillway::io {

// $TMPDIR or /tmp, unless that is in RAM and /var/tmp is not.
std::filesystem::path default_spill_folder();

bool is_in_ram(const std::filesystem::path& folder);

// The largest file that this process may write. Going past it raises SIGXFSZ.
uint64_t file_size_limit_bytes();

class SpillFile {
 public:
  // An empty file that has passed a write and a read, with O_DIRECT if that passed too.
  static absl::StatusOr<SpillFile> create(const std::filesystem::path& folder);

  // Allocates blocks up to `bytes`. If it fails, the file is as it was.
  absl::Status grow_to(uint64_t bytes);
  void shrink_to(uint64_t bytes);
  // Gives the blocks of that range back to the file system.
  absl::Status punch_hole(uint64_t offset_bytes, uint64_t bytes) const;

  // What the file system can give and still have a little left.
  uint64_t free_bytes() const;
  // Under WSL2, what the Windows drive can give that is likely to hold that file system.
  std::optional<uint64_t> windows_bytes() const;
  // Bytes a second, from writing and reading at most `limit_bytes`. Zero if there is no room to
  // try. The file must be empty, and is left so.
  double measure_speed(uint64_t limit_bytes);

  FileRef ref() const { return {file_.fd(), direct_}; }
  const std::filesystem::path& folder() const { return folder_; }
  // The same for files that share a file system.
  uint64_t device() const { return device_; }

 private:
  SpillFile(std::filesystem::path folder, NamelessFile file);
  absl::Status probe();
  absl::Status set_direct(bool direct);
  absl::Status write_and_read_back(uint64_t offset_bytes) const;
  absl::Status allocate_to(uint64_t bytes) const;

  std::filesystem::path folder_;
  NamelessFile file_;
  uint64_t device_ = 0;
  uint64_t size_bytes_ = 0;
  bool direct_ = false;
};

}  // namespace spillway::io
