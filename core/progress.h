// Shows how far a long load or save has come, on one line of a terminal.
#pragma once

#include <cstdint>
#include <string>

namespace spillway {

// It prints nothing unless stderr is a terminal and there is much to do, and nothing from a
// background thread or within another. Its line is erased when it ends.
class Progress {
 public:
  Progress(std::string what, uint64_t total_bytes);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void advance(uint64_t bytes);

 private:
  const std::string what_;
  const uint64_t total_bytes_;
  const bool shows_;
  uint64_t done_bytes_ = 0;
  int percent_ = -1;
};

}  // namespace spillway
