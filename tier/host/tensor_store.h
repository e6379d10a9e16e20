// Buffers of any size over the host and disk tiers. Safe from several threads.
#pragma once

#include <absl/container/btree_set.h>
#include <absl/container/node_hash_map.h>

#include <atomic>
#include <functional>
#include <memory>

#include "core/name.h"
#include "spillway/memory_report.h"
#include "tier/host/arena.h"
#include "tier/host/host_limit.h"
#include "tier/host/packer.h"
#include "tier/host/pinned_ranges.h"

namespace spillway::tier {

class TensorStore;

// Small buffers share chunks only within a family, whose members are written at the same times.
// Copies and logs are spare buffers, which a run could do without.
using Family = uint32_t;
inline constexpr Family kEssential = 0;
inline constexpr Family kCopies = 1;
inline constexpr Family kFirstLogFamily = 2;
inline constexpr Family kFirstInPlaceFamily = Family{1} << 31;

// A chunk that small buffers share. It is next used when the nearest of them is, so that one whose
// use is long overdue does not take the others away.
struct Pack {
  Chunk chunk;
  absl::btree_multiset<Tick> next_uses;
  Tick rank = kNever;  // what the cache was last told
};

// Bytes that start as zeros. They cost memory and disk traffic only once touched.
class Buffer {
 public:
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  uint64_t bytes() const { return bytes_; }
  // Whether it shares a chunk with other small buffers.
  bool packed() const { return pack_ != nullptr; }
  // Whether it was made with the bytes of source files.
  bool is_in_place() const { return family_ >= kFirstInPlaceFamily; }

 private:
  friend class TensorStore;
  friend class Pin;
  friend class ChunkHasher;
  // What a copy has yet to get from its source.
  struct LazyCopy {
    const std::shared_ptr<Buffer> source;
    const uint64_t offset_bytes;  // in the source, at the start of a chunk
    std::vector<bool> missing;    // for each chunk, guarded by the mutex
    // It is held while a chunk is copied.
    Mutex mutex{LockLevel::kLazyCopy};
  };

  Buffer(TensorStore& store, Role role, uint64_t bytes, NamePtr name, Family family)
      : store_(store), role_(role), bytes_(bytes), name_(std::move(name)), family_(family) {}
  // The chunks that those bytes touch, and those of its own that they cover.
  std::span<Chunk> chunks_of(uint64_t offset_bytes, uint64_t bytes);
  std::span<Chunk> chunks_within(uint64_t offset_bytes, uint64_t bytes);

  TensorStore& store_;
  const Role role_;
  const uint64_t bytes_;
  const NamePtr name_;
  const Family family_;
  std::vector<Chunk> chunks_;
  bool kept_ = false;                    // guarded by the store's mutex
  std::atomic<bool> only_read_ = false;  // it is in place, and has never been written

  std::unique_ptr<LazyCopy> lazy_copy_;        // null unless it is a copy
  std::vector<std::weak_ptr<Buffer>> copies_;  // guarded by the store's mutex
  std::atomic<bool> owes_copies_ = false;      // some of those may lack chunks

  // Instead of chunks of its own:
  Pack* pack_ = nullptr;
  Packer::Place place_;
  bool tiny_ = false;
  Tick next_use_ = kNever;               // guarded by the store's mutex
  std::atomic<bool> untouched_ = false;  // its place may still hold an earlier tenant's bytes
};

using BufferPtr = std::shared_ptr<Buffer>;

struct Extent {
  BufferPtr buffer;
  uint64_t offset_bytes = 0;
  uint64_t bytes = 0;
  Access access = Access::kRead;
};

inline Extent whole(const std::shared_ptr<Buffer>& buffer, Access access = Access::kRead) {
  return {buffer, 0, buffer->bytes(), access};
}

// Keeps extents in host memory until it is destroyed.
class Pin {
 public:
  Pin(Pin&& other) noexcept;
  Pin& operator=(Pin&&) = delete;
  ~Pin();

  // The bytes of an extent from `offset_bytes` on, as far as they are adjacent in memory.
  // Unless the pin is brief, that is to its end.
  std::span<std::byte> bytes(size_t extent, uint64_t offset_bytes = 0) const;

 private:
  friend class ChunkHasher;
  friend class TensorStore;
  Pin() = default;

  TensorStore* store_ = nullptr;
  absl::InlinedVector<Extent, 6> extents_;
  PinRequest request_;
};

// Reserves room for one more buffer of some size, until it is destroyed. It is for buffers that
// come and go, whose room has to be there whenever they come.
class Reservation {
 public:
  Reservation(TensorStore& store, Role role, uint64_t bytes);
  ~Reservation();
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;

 private:
  TensorStore& store_;
  const Role role_;
  const uint64_t bytes_;
};

// What tests replace.
struct Seams {
  std::function<std::unique_ptr<io::Queue>(std::unique_ptr<io::Queue>)> wrap_queue;
};

// It outlives its buffers.
class TensorStore {
 public:
  static absl::StatusOr<std::unique_ptr<TensorStore>> create(const Settings& settings,
                                                             const Seams& seams = {});
  // If a drive has stalled, its memory goes later, on a thread of its own.
  ~TensorStore();

  // As they were at the start.
  const Settings& settings() const { return settings_; }
  // The size that defaults are derived from.
  uint64_t usual_bytes() const {
    return usual_size_of(limit_->budget_bytes(), settings_.host_limit_bytes);
  }
  // Null if there is none.
  const std::shared_ptr<TraceLog>& trace() const { return trace_; }

  // Pins memory for that device from now on, and gives up that many chunks of the budget to stage
  // its copies. Call it once.
  absl::StatusOr<std::span<std::byte>> attach(std::shared_ptr<PageLocker> device,
                                              uint64_t staging_chunks);
  // Held pins are covered from then on. Whoever copies from a brief one covers it first.
  PinnedRanges& pinned_ranges() { return pinned_ranges_; }

  BufferPtr make_buffer(Role role, uint64_t bytes, NamePtr name, Family family = kEssential);
  // One whose bytes are those runs, which lie end to end from its start and are not empty. They are
  // read from their files, and take no spill space until they are written.
  BufferPtr make_in_place(Role role, const NamePtr& name, std::span<const SourceRun> runs);
  // While it has a writer, such a buffer counts as needing spill space. True if that is new. It
  // does nothing to any other.
  bool count_writer(Buffer& buffer, int change);
  // Reserves that space for good. The first pin that writes implies it.
  absl::Status make_writable(Buffer& buffer);
  // Makes sure that the tiers can hold every buffer. The first pin of a new buffer implies it.
  absl::Status reserve();
  // The same, for good, for any activations that are no more and no larger than those so far.
  absl::Status reserve_for_activations();
  // As its namesake in ChunkCache. Call it before a spare buffer is first pinned.
  bool reserve_spare(uint64_t chunks, uint64_t free_bytes) {
    return cache_->reserve_spare(chunks, free_bytes);
  }
  // Before the store refuses anything for lack of room in a tier, it calls `free_spare` for as long
  // as that says that it has freed spare buffers there. For the disk it first tries again after
  // `await_work`, which costs nothing but time. Set them before the first spare buffer is made.
  void on_lack_of_room(std::function<void()> await_work, std::function<bool(Tier)> free_spare) {
    await_work_ = std::move(await_work);
    free_spare_ = std::move(free_spare);
  }
  void trim_spill_space(bool thoroughly) { cache_->trim_spill_space(thoroughly); }
  // The error that a held pin of buffers of these sizes would get with nothing else pinned.
  absl::Status check_fits(std::span<const uint64_t> buffer_bytes) const;

  // All or nothing. Adds the time that it waited to `stalls`.
  absl::StatusOr<Pin> pin(std::span<const Extent> extents, Tenure tenure, Stalls& stalls);

  // Gives `target` the bytes of `source` if both are whole chunks, and those are on disk. Nothing
  // is moved: the two share their backings until one of them changes.
  bool share_backing(const Extent& source, const Extent& target);
  // Says that those bytes will not be read before they are written, so their chunks may be freed.
  void discard(const Extent& extent, Discard which = Discard::kAll);
  bool any_on_disk(const Extent& extent) const {
    return cache_->any_on_disk(extent.buffer->chunks_of(extent.offset_bytes, extent.bytes));
  }

  // A spare buffer that can take those bytes, and their place in it.
  Extent prepare_copy(const Extent& source);
  // From now on it has the bytes that its source has now, which nobody may be writing. A chunk on
  // disk is shared. One in memory is copied only once the source's is written, or its own is
  // pinned.
  void start_copy(const BufferPtr& copy);
  // Copies whatever it still lacks of those bytes.
  absl::Status complete_copy(const Extent& copy, Stalls& stalls);
  // Reads bytes within one chunk. If a copy still lacks them, it reads its source instead.
  absl::Status read_chunk(const Extent& extent, Stalls& stalls,
                          absl::FunctionRef<void(std::span<const std::byte>)> take);

  // Hints. They never block, and wrong ones cost only time.
  void set_now(Tick now) { cache_->set_now(now_ = now); }
  Tick now() const { return now_; }
  // How far every consumer reads ahead.
  void set_read_ahead_bytes(uint64_t bytes) { read_ahead_bytes_ = bytes; }
  uint64_t read_ahead_bytes() const { return read_ahead_bytes_; }
  void expect(const Extent& extent, Tick next_use);
  // The same for those of its own chunks that would have to be written before they could leave.
  void expect_unwritten(const Extent& extent, Tick next_use);
  // Returns the bytes that have to be read.
  uint64_t prefetch(const Extent& extent, Tick next_use);

  void await_transfers() { cache_->await_transfers(); }
  bool drive_has_room(uint64_t own_chunks) const { return cache_->drive_has_room(own_chunks); }
  bool spilling() const { return cache_->spilling(); }
  Thresholds thresholds() const { return cache_->thresholds(); }
  absl::Status set_thresholds(const Thresholds& thresholds) {
    return with_room([&] { return cache_->set_thresholds(thresholds); });
  }
  // One thread at a time calls these two, and `attach`.
  absl::Status set_host_budget(uint64_t bytes);
  absl::Status set_disk_budget(std::optional<uint64_t> bytes) {
    return with_room([&] { return cache_->set_disk_budget(bytes); });
  }
  // Whether a buffer stays off the disk once it is in memory.
  bool is_kept(const Buffer& buffer) const {
    const MutexLock lock(mutex_);
    return buffer.kept_;
  }
  absl::Status set_kept(Buffer& buffer, bool kept);
  bool cannot_write() const { return cache_->cannot_write(); }
  absl::Status spill_to(const std::filesystem::path& folder) { return cache_->spill_to(folder); }

  Census census() const { return cache_->census(); }
  Stats stats() const;
  // Of the host and the disk.
  MemoryReport memory_report() const;
  uint64_t resident_bytes() const;
  Demand take_demand() { return cache_->take_demand(); }
  HostLimit& limit() { return *limit_; }

 private:
  friend class Reservation;
  friend class Buffer;
  friend class Pin;
  friend class ChunkHasher;

  // Tiny buffers have packs of their own, since those stay in memory.
  struct Pool {
    Packer packer;
    absl::node_hash_map<uint64_t, Pack> packs;
  };

  explicit TensorStore(Settings settings) : settings_(std::move(settings)) {}
  Pool& pool_of(const Buffer& buffer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void destroy(Buffer& buffer);
  void rank(Pack& pack) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void announce(Role role, uint64_t bytes, int count);
  absl::Status explain_refusal(const Refusal& refusal, std::span<const uint64_t> range_bytes) const;
  PinRequest request_for(std::span<const Extent> extents, Tenure tenure) const;
  absl::Status with_room(absl::FunctionRef<absl::Status()> attempt);
  // It pays no heed to copies.
  absl::StatusOr<Pin> pin_as_is(std::span<const Extent> extents, Tenure tenure, Stalls& stalls);
  // Completes the copies of those bytes, which are about to change.
  absl::Status pay_copies(const Extent& source, Stalls& stalls);
  Extent source_of_chunk(const Buffer& copy, size_t index) const;
  bool share_chunk(Buffer& copy, size_t index);
  void back_chunks(Buffer& buffer, std::span<const SourceRun> runs);
  void leave_pack_in_place(const Buffer& buffer);

  const Settings settings_;
  std::shared_ptr<TraceLog> trace_;
  std::shared_ptr<PageLocker> device_;
  std::unique_ptr<Arena> arena_;
  PinnedRanges pinned_ranges_;
  std::unique_ptr<ChunkCache> cache_;
  std::unique_ptr<HostLimit> limit_;
  Stats constants_;
  std::function<void()> await_work_ = [] {};
  std::function<bool(Tier)> free_spare_ = [](Tier /*tier*/) { return false; };
  std::atomic<Tick> now_ = 0;
  std::atomic<Family> in_place_family_ = kFirstInPlaceFamily;
  std::atomic<uint64_t> read_ahead_bytes_ = 0;

  mutable Mutex mutex_{LockLevel::kTensorStore};
  absl::node_hash_map<std::tuple<Role, bool, Family>, Pool> pools_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<Buffer*> buffers_ ABSL_GUARDED_BY(mutex_);
  PerRole<Tally> announced_ ABSL_GUARDED_BY(mutex_);
  Tally activations_ ABSL_GUARDED_BY(mutex_);
  uint64_t most_activation_chunks_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace spillway::tier
