// Which chunk is in which frame of the arena, and moving them about. Not thread-safe.
#pragma once

#include <absl/container/btree_set.h>

#include <span>
#include <vector>

#include "tier/chunk.h"
#include "tier/windows.h"

namespace spillway::tier {

class FrameTable {
 public:
  FrameTable(std::span<std::byte> memory, uint64_t chunk_bytes);

  uint64_t size() const { return owners_.size(); }
  uint64_t free() const { return free_.size(); }
  uint64_t peak_used() const { return peak_used_; }
  uint64_t relocated_bytes() const { return relocated_bytes_; }
  // Null for a free frame.
  std::span<Chunk* const> owners() const { return owners_; }

  // Safe from any thread while the chunk is pinned.
  std::span<std::byte> memory_of(const Chunk& chunk) const {
    return {address(chunk.frame), chunk.bytes};
  }

  // Gives the chunk a free frame, beside its neighbours if possible. One must be free.
  void assign(Chunk& chunk);
  void release(Chunk& chunk);

  // Makes each run adjacent, and assigns frames to those of its chunks that have none. Enough must
  // be free. If something is in the way (above kMovable), it changes nothing and returns that.
  FrameUse arrange(std::span<const std::span<Chunk>> runs);
  // Gives up the last `count` frames for good, on the same terms. As many must be free.
  FrameUse withdraw(uint64_t count);
  static bool adjacent(std::span<const Chunk> run);

 private:
  std::byte* address(Frame frame) const { return memory_.data() + frame * chunk_bytes_; }
  Frame free_frame_for(const Chunk& chunk) const;
  FrameUse use_of(Frame frame) const;
  void put(Chunk& chunk, Frame frame);
  void move(Chunk& chunk, Frame target);

  const std::span<std::byte> memory_;
  const uint64_t chunk_bytes_;
  std::vector<Chunk*> owners_;
  absl::btree_set<Frame> free_;
  uint64_t peak_used_ = 0;
  uint64_t relocated_bytes_ = 0;
};

}  // namespace spillway::tier
