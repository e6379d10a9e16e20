// Lets a test watch and fail the calls that change a file system. The linker routes them here.
#pragma once

#include <functional>
#include <string_view>

namespace spillway::testing {

// One at a time exists, and only its thread is watched.
struct FileCalls {
  FileCalls();
  ~FileCalls();
  FileCalls(const FileCalls&) = delete;
  FileCalls& operator=(const FileCalls&) = delete;

  // Gives the errno with which that call fails, or zero. The calls that these make are not seen.
  std::function<int(std::string_view call)> before;
  std::function<void(int fd)> after_sync;
};

}  // namespace spillway::testing
