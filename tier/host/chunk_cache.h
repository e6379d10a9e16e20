// Lets many threads pin chunks in host memory: who goes first, who waits and who is refused.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include <thread>

#include "core/config/settings.h"
#include "core/mutex.h"
#include "tier/host/ledger.h"
#include "tier/host/residency.h"

namespace spillway::tier {

enum class Tenure {
  // At most kWorkingChunks, ended without waiting for anything else. Never refused for room.
  kBrief,
  // For as long as a caller likes.
  kHeld,
  // The same for a buffer whose size follows the budget, and so says nothing of what a run needs.
  kScratch,
};

// Whether it is a caller who decides when the pin ends.
constexpr bool is_held(Tenure tenure) { return tenure != Tenure::kBrief; }

struct PinRequest {
  struct Need {
    Chunk* chunk;
    Access access;
  };

  Tenure tenure = Tenure::kBrief;
  absl::InlinedVector<Need, kWorkingChunks> needs;  // each chunk once
  absl::InlinedVector<std::span<Chunk>, 2> runs;    // disjoint; these must be adjacent
  std::thread::id thread = std::this_thread::get_id();
};

// Why a held request found no room.
struct Refusal {
  uint64_t wanted_chunks = 0;
  uint64_t held_chunks = 0;       // by other leases
  uint64_t host_only_chunks = 0;  // by Thresholds::lowest_tier
  uint64_t withdrawn_chunks = 0;

  uint64_t total_chunks() const {
    return wanted_chunks + held_chunks + host_only_chunks + withdrawn_chunks + kWorkingChunks;
  }
};

// The most chunks that a tier has had to hold.
struct Demand {
  uint64_t frames = 0;
  uint64_t slots = 0;
};

// What there is to hold, and where.
struct Census {
  Ledger ledger;  // without the spare chunks
  uint64_t frames = 0;
  Thresholds thresholds;
  DriveRates drive;
};

enum class Discard { kAll, kSpilledOnly };

class ChunkCache {
 public:
  ChunkCache(const Settings& settings, std::span<std::byte> arena,
             std::unique_ptr<io::SpillSpace> disk, std::unique_ptr<io::Queue> queue,
             TraceLog* trace);
  // See Mover. Launch it before anything else.
  Mover& mover() { return mover_; }

  // The chunks stay where they are in memory until `remove`, which needs them unpinned.
  void add(std::span<Chunk> chunks);
  void remove(std::span<Chunk> chunks);
  void announce(Role role, uint64_t chunks);
  // Makes sure that the tiers can hold every chunk added or announced so far.
  absl::Status reserve();
  // Whether a pin of these would have to reserve first.
  bool lacks_reservation(const PinRequest& request) const;
  // Reserves for that many more chunks too, unless the drives would be left with less than
  // `free_bytes`. A disk budget overrules that.
  bool reserve_spare(uint64_t chunks, uint64_t free_bytes);
  // Gives the spill space back that no chunk needs. See io::SpillSpace::shrink_to.
  void trim_spill_space(bool thoroughly);
  Census census() const;

  // Keeps chunks off the disk, or undoes one such call. It does not bring them in.
  absl::Status keep(std::span<Chunk> chunks, bool kept);
  // Whether the drive has refused a write. After `spill_to`, writes go to a new file there. Of
  // the spare chunks it has room only for those in memory, so no others may be written until
  // `reserve`.
  bool cannot_write() const;
  absl::Status spill_to(const std::filesystem::path& folder);
  absl::Status set_disk_budget(std::optional<uint64_t> bytes);

  struct Size {
    uint64_t frames;                   // that may be in use
    uint64_t least;                    // that it could shrink to now
    uint64_t withdrawn;                // beside them
    std::optional<uint64_t> resident;  // known while it is elastic
  };
  Size size() const;
  // Makes an elastic cache that large, or as near as leases allow. It may wait for transfers.
  absl::Status resize(uint64_t frames);
  // Makes it elastic, within an arena that has that many frames now.
  void make_elastic(uint64_t arena_frames);
  // Gives it just the `frames` that follow the first `withdrawn`, which are the caller's for good.
  // It is not elastic afterwards. `then` runs before any chunk can be pinned again, and with
  // `unpinned` while none is.
  absl::Status confine(uint64_t withdrawn, uint64_t frames, bool unpinned,
                       absl::FunctionRef<void()> then);
  // Since the last call.
  Demand take_demand();
  // The most chunks that leases have held at once, since the last call or now.
  uint64_t take_most_held();
  bool has_leases() const;
  // The frames that it needs, withdrawn ones included, if leases hold that many chunks.
  uint64_t frames_needed(uint64_t held_chunks) const;

  // All or nothing. Adds the time that it waited to `stalls`.
  absl::StatusOr<std::optional<Refusal>> pin(const PinRequest& request, Stalls& stalls);
  // Gives unpinned chunks the backings of others, in place of their own bytes. False, and nothing
  // changes, unless each of those is on disk or empty.
  bool share(std::span<const Chunk> sources, std::span<Chunk> targets);
  // Null unless source files back it.
  std::shared_ptr<const SourceRuns> runs_of(const Chunk& chunk) const;
  // Changes what backs a chunk that is in place. False, and nothing changes, if it is in use or has
  // been written.
  bool edit_runs(Chunk& chunk, absl::FunctionRef<void(SourceRuns&)> edit);
  // Counts one more or less who may write chunks that are in place. True if any needs a slot only
  // now.
  bool count_writer(std::span<Chunk> chunks, int change);
  // Makes the chunks empty that are idle. It never waits.
  void discard(std::span<Chunk> chunks, Discard which);
  // Whether one of them has its bytes on disk, or on their way there.
  bool any_on_disk(std::span<const Chunk> chunks) const;
  // Notes the checksum of a pinned chunk that nobody is writing any more.
  void seal(Chunk& chunk, uint64_t sum);
  void unpin(const PinRequest& request);
  std::byte* memory_of(const Chunk& pinned) const ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return frames_.memory_of(pinned).data();
  }

  void set_now(Tick now);
  // With `only`, it passes over the chunks in other states.
  void expect(std::span<Chunk> chunks, Tick next_use, bool (*only)(ChunkState) = nullptr);
  // Returns the bytes that have to be read.
  uint64_t prefetch(std::span<Chunk> chunks);
  void note_tenant(Chunk& chunk, uint64_t tensor_bytes);

  // Returns once nothing is on its way to or from the disk.
  void await_transfers();
  // See Residency.
  bool drive_has_room(uint64_t own_chunks);
  // Whether some chunks have to be on disk.
  bool spilling() const;
  Thresholds thresholds() const;
  absl::Status set_thresholds(const Thresholds& thresholds);
  void report(Stats& stats) const;
  // How many of the chunks' bytes are valid in that tier.
  uint64_t bytes_in(Tier tier, std::span<const Chunk> chunks) const;

 private:
  enum class Verdict { kPlaced, kNeedsTurn, kWait, kBlockedByLeases, kDriveFailed };

  absl::Status reserve_under(const Thresholds& thresholds, std::optional<uint64_t> frames = {})
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool is_reserved(const PinRequest& request) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t slots_needed(const Ledger& ledger, const Thresholds& thresholds, uint64_t frames) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void count_keeper(Chunk& chunk, bool kept) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status drive_error() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status overdue_error() const;
  void watch_drive() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t least_frames(const Thresholds& thresholds) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::optional<Refusal>> admit(const PinRequest& request, Stalls& stalls)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void begin_turn(double& seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void end_turn() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<Verdict> lack_of_room(uint64_t frames) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Verdict verdict_on(FrameUse obstacle) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Verdict try_place(const PinRequest& request, bool has_turn) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Refusal demand_of(const PinRequest& request) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t without_scratch(const Refusal& demand) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void claim(const PinRequest& request, bool claimed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool wait_for_other_leases(const PinRequest& request,
                             std::chrono::steady_clock::time_point deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void fill(const PinRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These two release the mutex while they work. The first is for the thread whose turn it is.
  void run_frame_jobs(std::vector<Chunk*> filled = {}) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void run_file_call(absl::FunctionRef<void()> call) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  void await_file_calls() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void check(Chunk& chunk) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool crowded() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void take_pins(const PinRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void release_pins(const PinRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void wait(double& seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void settle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Settings settings_;
  // The mover needs this to finish each transfer, so no copy and no file call is made under it.
  mutable Mutex mutex_{LockLevel::kChunkCache};
  CondVar changed_;

  std::unique_ptr<io::SpillSpace> disk_ ABSL_GUARDED_BY(mutex_);
  FrameTable frames_ ABSL_GUARDED_BY(mutex_);
  Residency residency_ ABSL_GUARDED_BY(mutex_);
  Ledger ledger_ ABSL_GUARDED_BY(mutex_);
  uint64_t withdrawn_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t most_frames_ ABSL_GUARDED_BY(mutex_) = settings_.frames();  // that the arena has had
  Demand demand_ ABSL_GUARDED_BY(mutex_);
  uint64_t most_held_ ABSL_GUARDED_BY(mutex_) = 0;
  std::chrono::steady_clock::time_point next_watch_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_serial_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t reserved_serial_ ABSL_GUARDED_BY(mutex_) = 0;

  // Requests that need frames are placed one at a time, in order of arrival. The one whose turn it
  // is waits only for things that end by themselves: transfers and brief pins.
  uint64_t next_ticket_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t turn_ ABSL_GUARDED_BY(mutex_) = 0;
  // It needs busy frames, so nothing new may make frames busy.
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;

  bool in_file_call_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t brief_requests_ ABSL_GUARDED_BY(mutex_) = 0;
  PerRole<uint64_t> held_chunks_ ABSL_GUARDED_BY(mutex_);     // of those without keepers
  PerRole<uint64_t> scratch_chunks_ ABSL_GUARDED_BY(mutex_);  // among those
  using ThreadHash = std::hash<std::thread::id>;
  absl::flat_hash_map<std::thread::id, uint64_t, ThreadHash> holders_ ABSL_GUARDED_BY(mutex_);
  // Threads that have found no room since a lease last ended.
  absl::flat_hash_set<std::thread::id, ThreadHash> blocked_ ABSL_GUARDED_BY(mutex_);

  Mover mover_;  // last: its thread uses everything above
};

}  // namespace spillway::tier
