// Keeps the right chunks in frames: loading, eviction, write-back and prefetch. Not thread-safe.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>
#include <functional>

#include "core/config/settings.h"
#include "core/telemetry/trace_log.h"
#include "spillway/stats.h"
#include "tier/disk/drive_meter.h"
#include "tier/disk/mover.h"
#include "tier/host/eviction_order.h"
#include "tier/host/frame_table.h"

namespace spillway::tier {

// It never waits. It starts transfers, and is told when they have finished.
class Residency {
 public:
  // `trace` may be null.
  Residency(FrameTable& frames, io::SpillSpace& disk, Mover& mover, const Settings& settings,
            TraceLog* trace);

  const Thresholds& thresholds() const { return thresholds_; }
  void set_thresholds(const Thresholds& thresholds);
  void set_now(Tick now) { now_ = now; }

  // Runs `edit` on a chunk and ranks it again. Every change to a chunk goes through here.
  template <typename Edit>
  void change(Chunk& chunk, Edit edit) {
    if (EvictionOrder<Chunk>* order = order_of(chunk)) order->erase(chunk);
    edit();
    if (EvictionOrder<Chunk>* order = order_of(chunk)) order->insert(chunk);
  }
  void apply(Chunk& chunk, ChunkEvent event);

  // Evicts towards `count` free frames. True once there are that many.
  bool make_room(uint64_t count);
  // Starts to bring a chunk's bytes into the frame that it has just been given. Zeros are left as a
  // job of the frame table. A chunk that is to be overwritten keeps the bytes of the frame's last
  // owner, unless the writer is `untrusted`.
  void fill(Chunk& chunk, Access access, bool untrusted);
  // Gives an empty chunk the bytes of one that is valid on disk, without moving any.
  void share(const Chunk& source, Chunk& target);
  // The same with the bytes of source files.
  void back_with(Chunk& chunk, SourceRuns runs);
  // For a kChecking chunk. One that is wrong is read again, and then the mover checks it.
  void finish_check(Chunk& chunk, bool intact);
  void drop(Chunk& chunk);
  // Makes a chunk empty. It has no transfer in flight.
  void forget(Chunk& chunk);

  void wish(Chunk& chunk);
  // Starts the background work that is due. `crowded` says that not all chunks fit in the frames.
  void pump(bool may_prefetch, bool crowded);
  void finish(const Transfer& transfer);

  const PerRole<uint64_t>& slots_taken() const { return slots_taken_; }
  DriveRates drive_rates() const { return meter_.rates(); }
  bool transferring() const { return reading_ + writing_ > 0; }
  // Whether the drive could take more, were it not for that many chunks that the caller asked for.
  bool drive_has_room(uint64_t own_chunks) const {
    return reading_ + writing_ + wishes_.size() < own_chunks + lane_depth_;
  }
  // Why a chunk is kFailed.
  const absl::Status& read_error(const Chunk& chunk) const { return read_errors_.at(&chunk); }
  // After a write has failed for good nothing more is written. Dirty chunks stay readable.
  const absl::Status& write_error() const { return write_error_; }
  // Once the spill space has moved.
  void forget_write_error();
  void count_use(Chunk& chunk, Access access);
  void report(Stats& stats) const;
  // The spill folder or the source file.
  std::string place_of(const Backing& backing) const;

 private:
  EvictionOrder<Chunk>* order_of(const Chunk& chunk);
  Chunk* furthest() const;
  void transfer(Chunk& chunk, Lane lane, std::function<void()> prepare = {});
  void set_backing(Chunk& chunk, BackingPtr backing);
  // Chunks that were added after the last reservation may crowd the others before there are slots.
  bool lacks_slot(const Chunk& victim) const;
  void evict(Chunk& chunk);
  void forget_wish(Chunk& chunk);
  bool prefetch();

  FrameTable& frames_;
  io::SpillSpace& disk_;
  Mover& mover_;
  // How many prefetches, and how many background writes, may be under way.
  const uint64_t lane_depth_;
  TraceLog* const trace_;

  Thresholds thresholds_;
  Tick now_ = 0;
  EvictionOrder<Chunk> spillable_;
  EvictionOrder<Chunk> last_resort_;  // below Thresholds::min_spill_size
  std::deque<Chunk*> wishes_;
  bool backed_off_ = false;  // the wishes wait for room, and not for the drive
  bool above_watermark_ = false;

  uint64_t reading_ = 0;
  uint64_t writing_ = 0;
  absl::flat_hash_map<const Chunk*, absl::Status> read_errors_;
  absl::Status write_error_;

  PerRole<uint64_t> slots_taken_;
  PerRole<uint64_t> host_bytes_;
  PerRole<uint64_t> disk_bytes_;
  PerRole<uint64_t> host_hits_;
  PerRole<Traffic> disk_traffic_;
  uint64_t demand_read_bytes_ = 0;
  DriveMeter meter_;
};

}  // namespace spillway::tier
