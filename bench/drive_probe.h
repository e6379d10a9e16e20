// Measures what a drive gives to reads and writes together, with no store and no checksums.
#pragma once

#include "io/spill_space.h"
#include "tier/host/arena.h"

namespace spillway::bench {

class DriveProbe {
 public:
  // Requests go round `memory_bytes`, as a store's do, so that no buffer is in a cache.
  DriveProbe(const std::vector<std::filesystem::path>& folders, uint64_t file_bytes,
             uint64_t memory_bytes);

  // Reads the whole file and writes it.
  double bytes_per_second();

 private:
  void move(size_t requests, bool reads_too);

  const std::unique_ptr<tier::Arena> buffers_;
  const std::unique_ptr<io::SpillSpace> space_;
  const std::unique_ptr<io::Queue> queue_;
  std::vector<io::Slot> slots_;
};

}  // namespace spillway::bench
