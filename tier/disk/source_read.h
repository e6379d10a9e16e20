// Fills a chunk from the source files that back it, one request after another.
#pragma once

#include "io/unaligned_read.h"
#include "tier/disk/backing.h"

namespace spillway::tier {

// It serves one chunk at a time.
class SourceRead {
 public:
  void begin() { run_ = done_elements_ = checksum_ = 0; }
  io::Request next_request(const Backing& backing, std::span<std::byte> blocks);
  // Moves what that request has brought into the chunk. True if that was the last of it.
  bool take(const Backing& backing, std::span<std::byte> memory);
  // Call it after the last request, or one that has failed. The first read of a backing gives that
  // its checksum, and counts only if its files are unchanged.
  absl::Status finish(Backing& backing, const absl::Status& status) const;

 private:
  io::UnalignedRead read_;
  size_t run_ = 0;
  uint64_t done_elements_ = 0;  // of that run
  uint64_t checksum_ = 0;
};

}  // namespace spillway::tier
