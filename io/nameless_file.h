// Makes spill files that leave nothing behind, on file systems of every kind.
#pragma once

#include <filesystem>

#include "io/unique_fd.h"

namespace spillway::io {

// An empty file with no name, where the file system allows that. NFS gives such a file a name of
// its own, and the Windows drives of WSL need it to keep one. There it is in a hidden folder, where
// it stays locked while it is in use, and the next one that is made removes those that are not.
class NamelessFile {
 public:
  // Sets `error` to an `errno`, or to zero if there is a file.
  static NamelessFile create(const std::filesystem::path& folder, int& error);

  NamelessFile(NamelessFile&& other) noexcept = default;
  NamelessFile& operator=(NamelessFile&& other) noexcept = default;
  ~NamelessFile();

  int fd() const { return fd_.get(); }

 private:
  NamelessFile() = default;

  UniqueFd fd_;
  std::filesystem::path hidden_folder_;  // empty if it needs none
  std::filesystem::path name_;           // empty if it has none
};

}  // namespace spillway::io
