// Measures what a drive gives to reads and writes together, with no store and no checksums.
#pragma once

#include <atomic>

#include "io/spill_space.h"
#include "tier/host/arena.h"

namespace spillway::bench {

class DriveProbe {
 public:
  // Requests go round `memory_bytes`, as a store's do, so that no buffer is in a cache.
  DriveProbe(const std::vector<std::filesystem::path>& folders, uint64_t file_bytes,
             uint64_t memory_bytes);

  // Reads the whole file and writes it. Meanwhile another thread keeps pace with the bare work of
  // an update on that many parameters for each byte: the Adam kernel, and one copy of the weights.
  // The two wait for nothing of each other's, and share only the memory bus and the cores.
  double bytes_per_second(double parameters_per_byte = 0);

 private:
  void move(size_t requests, bool reads_too);
  void update(double parameters_per_byte, uint64_t all_bytes);

  const std::unique_ptr<tier::Arena> buffers_;
  const std::unique_ptr<tier::Arena> arrays_;
  const std::unique_ptr<io::SpillSpace> space_;
  const std::unique_ptr<io::Queue> queue_;
  std::vector<io::Slot> slots_;
  std::atomic<uint64_t> moved_bytes_ = 0;
};

}  // namespace spillway::bench
