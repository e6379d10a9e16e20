// What has been done to an open file on this machine, as inotify tells it.
#pragma once

#include <cstdint>

namespace spillway::io {

// Safe from several threads.
class FileWatch {
 public:
  struct Counts {
    uint64_t writes = 0;  // those through a mapping are not told
    uint64_t others = 0;  // changes of its names, its permissions, its owners or its times
  };

  // `path` leads to the file now. The watch stays with that file, whatever its name becomes.
  explicit FileWatch(const char* path);
  ~FileWatch();
  FileWatch(const FileWatch&) = delete;
  FileWatch& operator=(const FileWatch&) = delete;

  // Since it was made. They stay zero where the kernel has no watch to give.
  Counts counts() const;

 private:
  int watch_ = -1;
  Counts before_;
};

}  // namespace spillway::io
