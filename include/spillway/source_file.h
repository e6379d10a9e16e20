// Files that hold the values of tensors, so that those need not be copied to the spill drive.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <span>

#include "spillway/types.h"

namespace spillway {

// It keeps the file open and only reads it, so renaming, replacing or deleting that does no harm.
// Safe from several threads.
class SourceFile {
 public:
  static absl::StatusOr<std::shared_ptr<const SourceFile>> open(const std::filesystem::path& path);
  // The very file that is open as `fd`, whatever has its name by now. The caller keeps `fd`.
  static absl::StatusOr<std::shared_ptr<const SourceFile>> reopen(int fd,
                                                                  std::filesystem::path path);
  // Whether a SourceFile of this process has that file open, so that it must not be overwritten.
  static bool is_in_use(const std::filesystem::path& path);
  ~SourceFile();
  SourceFile(const SourceFile&) = delete;
  SourceFile& operator=(const SourceFile&) = delete;

  // These two are as they were when it was opened.
  const std::filesystem::path& path() const;
  uint64_t bytes() const;

  // kDataLoss if its contents may have changed since it was opened.
  absl::Status check_unchanged() const;
  // Whether nothing at all has been done to it since then, not even a change of its name.
  bool is_untouched() const;
  // The bytes need not be aligned. It fails unless the file is unchanged afterwards.
  absl::Status read(uint64_t offset_bytes, std::span<std::byte> out) const;

  int fd() const;
  // Whether reads of `fd` bypass the page cache.
  bool is_direct() const;

 private:
  struct Impl;
  explicit SourceFile(std::unique_ptr<Impl> impl);
  const std::unique_ptr<Impl> impl_;
};

// Elements that follow each other in a file.
struct FileRange {
  std::shared_ptr<const SourceFile> file;
  uint64_t offset_bytes = 0;
  uint64_t elements = 0;
  DType dtype = DType::kByte;  // as they are stored
};

}  // namespace spillway
