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

// A chunk that small buffers share. It is next used when the first of them is.
struct Pack {
  Chunk chunk;
  absl::btree_multiset<Tick> next_uses;
};

// Bytes that start as zeros. They cost memory and disk traffic only once touched.
class Buffer {
 public:
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  uint64_t bytes() const { return bytes_; }

 private:
  friend class TensorStore;
  friend class Pin;
  friend class ChunkHasher;
  Buffer(TensorStore& store, Role role, uint64_t bytes, NamePtr name)
      : store_(store), role_(role), bytes_(bytes), name_(std::move(name)) {}
  std::span<Chunk> chunks_of(uint64_t offset_bytes, uint64_t bytes);

  TensorStore& store_;
  const Role role_;
  const uint64_t bytes_;
  const NamePtr name_;
  std::vector<Chunk> chunks_;
  bool kept_ = false;  // guarded by the store's mutex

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
  // With Tenure::kHeld that is to its end.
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

  std::shared_ptr<Buffer> make_buffer(Role role, uint64_t bytes, NamePtr name);
  // Makes sure that the tiers can hold every buffer. The first pin of a new buffer implies it.
  absl::Status reserve() { return cache_->reserve(); }
  // The same, for good, for any activations that are no more and no larger than those so far.
  absl::Status reserve_for_activations();
  // The error that a held pin of buffers of these sizes would get with nothing else pinned.
  absl::Status check_fits(std::span<const uint64_t> buffer_bytes) const;

  // All or nothing. Adds the time that it waited to `stalls`.
  absl::StatusOr<Pin> pin(std::span<const Extent> extents, Tenure tenure, Stalls& stalls);

  // Gives a new buffer of one chunk the bytes that start a chunk of another, if those are on disk.
  // Nothing is moved: the two share their backing until one of them changes.
  bool share_backing(Buffer& source, uint64_t offset_bytes, Buffer& target);

  // Hints. They never block, and wrong ones cost only time.
  void set_now(Tick now) { cache_->set_now(now_ = now); }
  Tick now() const { return now_; }
  // How far every consumer reads ahead.
  void set_read_ahead_bytes(uint64_t bytes) { read_ahead_bytes_ = bytes; }
  uint64_t read_ahead_bytes() const { return read_ahead_bytes_; }
  void expect(const Extent& extent, Tick next_use);
  // Returns the bytes that have to be read.
  uint64_t prefetch(const Extent& extent, Tick next_use);

  void await_transfers() { cache_->await_transfers(); }
  bool spilling() const { return cache_->spilling(); }
  Thresholds thresholds() const { return cache_->thresholds(); }
  absl::Status set_thresholds(const Thresholds& thresholds) {
    return cache_->set_thresholds(thresholds);
  }
  // One thread at a time calls these two, and `attach`.
  absl::Status set_host_budget(uint64_t bytes);
  absl::Status set_disk_budget(std::optional<uint64_t> bytes) {
    return cache_->set_disk_budget(bytes);
  }
  // Whether a buffer stays off the disk once it is in memory.
  absl::Status set_kept(Buffer& buffer, bool kept);
  bool cannot_write() const { return cache_->cannot_write(); }
  absl::Status spill_to(const std::filesystem::path& folder) { return cache_->spill_to(folder); }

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
  void announce(Role role, uint64_t bytes, int count);
  absl::Status explain_refusal(const Refusal& refusal, std::span<const uint64_t> range_bytes) const;
  PinRequest request_for(std::span<const Extent> extents, Tenure tenure) const;

  const Settings settings_;
  std::shared_ptr<TraceLog> trace_;
  std::shared_ptr<PageLocker> device_;
  std::unique_ptr<Arena> arena_;
  PinnedRanges pinned_ranges_;
  std::unique_ptr<ChunkCache> cache_;
  std::unique_ptr<HostLimit> limit_;
  Stats constants_;
  std::atomic<Tick> now_ = 0;
  std::atomic<uint64_t> read_ahead_bytes_ = 0;

  mutable Mutex mutex_{LockLevel::kTensorStore};
  absl::node_hash_map<std::pair<Role, bool>, Pool> pools_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<const Buffer*> buffers_ ABSL_GUARDED_BY(mutex_);
  PerRole<Tally> announced_ ABSL_GUARDED_BY(mutex_);
  Tally activations_ ABSL_GUARDED_BY(mutex_);
  uint64_t most_activation_chunks_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace spillway::tier
