// Which chunk is in which frame of the arena, and moving them about. Not thread-safe.
#pragma once

#include <absl/container/btree_set.h>

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "tier/host/chunk.h"
#include "tier/host/windows.h"

namespace spillway::tier {

// The slow part of a change to the table. Its caller does these in order, without holding the lock
// that guards the table, and before anyone uses those frames.
using FrameJob = std::function<void()>;

// An elastic table may use any of its frames, but only so many at once, and keeps no more than that
// resident. It therefore shrinks without moving a chunk.
class FrameTable {
 public:
  FrameTable(std::span<std::byte> memory, uint64_t chunk_bytes, bool elastic = false);

  // How many frames may be in use.
  uint64_t size() const { return size_; }
  uint64_t used() const { return owners_.size() - first_ - free_.size(); }
  uint64_t free() const { return size_ - used(); }
  bool elastic() const { return elastic_; }
  // Of an elastic table.
  uint64_t resident() const { return used() + warm_.size(); }
  // Of an elastic table, to no less than is used.
  void resize(uint64_t frames);
  // Of an elastic table, whose memory has grown to hold that many.
  void extend_to(uint64_t frames);
  // Of a table that has never been confined.
  void make_elastic();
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
  // Moves every chunk into the `count` frames from `first` on, on the same terms. They must be
  // enough. The table is not elastic afterwards, and never uses the frames before those again.
  FrameUse confine(Frame first, uint64_t count);
  static bool adjacent(std::span<const Chunk> run);
  void zero(const Chunk& chunk);

  // What the calls so far have left to do, and the chunks that they have moved.
  std::vector<FrameJob> take_jobs() { return std::exchange(jobs_, {}); }
  std::vector<Chunk*> take_moved() { return std::exchange(moved_, {}); }

 private:
  std::byte* address(Frame frame) const { return memory_ + frame * chunk_bytes_; }
  Frame free_frame_for(const Chunk& chunk) const;
  FrameUse use_of(Frame frame) const;
  void warm(Frame frame);
  void release_pages(Frame first, uint64_t count);
  void cool_down_to(uint64_t resident_frames);
  void put(Chunk& chunk, Frame frame);
  void move(Chunk& chunk, Frame target);

  std::byte* const memory_;
  const uint64_t chunk_bytes_;
  std::vector<Chunk*> owners_;
  Frame first_ = 0;
  uint64_t size_;
  bool elastic_;
  absl::btree_set<Frame> free_;
  absl::btree_set<Frame> warm_;  // the free frames of an elastic table that are resident
  std::vector<FrameJob> jobs_;
  std::vector<Chunk*> moved_;
  uint64_t peak_used_ = 0;
  uint64_t relocated_bytes_ = 0;
};

}  // namespace spillway::tier
