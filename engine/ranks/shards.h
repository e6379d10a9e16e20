// This rank's shards of the tensors and states that all ranks have together. The exchange's thread
// reads and changes them on behalf of the other ranks.
#pragma once

#include "engine/access/local_tensors.h"
#include "engine/ranks/negotiation.h"

namespace spillway::engine {

// This rank's part of one tensor, or of one optimizer state.
struct Shard {
  const Tensor& tensor() const { return *values->tensor; }
  const BlockCyclic& layout() const { return *tensor().sharding; }
  // Those elements of the whole tensor, as bytes of one of its arrays.
  Slice slice(Segment elements, Slice::Array array = Slice::kValues) const;
  // Where that rank's part of those elements is in its shard.
  Segment own(Segment elements, int rank) const {
    return {layout().before(rank, elements.begin), layout().before(rank, elements.end)};
  }

  uint64_t serial = 0;  // the same on every rank
  // The shard of the tensor, or for a state that of its weights.
  LocalTensorPtr values;
  // The buffer of those. The tensor's own field is under a lock that is held while updates are
  // awaited.
  BufferPtr buffer;
  StateAccessPtr state;

  Mutex mutex{LockLevel::kShard};
  // The mean of the ranks' gradients, for the latest version that any of them has sent.
  TensorAccessPtr mean ABSL_GUARDED_BY(mutex);
  Version version ABSL_GUARDED_BY(mutex);
  bool discarded ABSL_GUARDED_BY(mutex) = false;
};
using ShardPtr = std::shared_ptr<Shard>;

// Safe from several threads.
class Shards {
 public:
  Shards(int rank, int ranks) : rank_(rank), ranks_(ranks) {}

  // Gives it the next serial.
  void add(const ShardPtr& shard);
  // One more rank has no use for it. It is dropped once none has.
  void retire(uint64_t serial);

  // In these two, the bytes are this rank's part of the slice. They are added to a gradient if the
  // slice has a version.
  absl::Status read(const Slice& slice, std::span<std::byte> bytes);
  absl::Status write(const Slice& slice, std::span<const std::byte> bytes);
  // Nothing if all ranks have removed the tensor.
  std::optional<DType> dtype_of(const Slice& slice) const;

  // The shard of the gradient, with that version's values. It fails if they are gone.
  static absl::StatusOr<TensorPtr> gradient(Shard& shard, Version version);
  // Frees that version's values.
  static void discard(Shard& shard, Version version);

 private:
  struct Entry {
    ShardPtr shard;
    int retirements = 0;
  };

  ShardPtr find(uint64_t serial) const;
  // This rank's elements of the slice, which have that width.
  Segment own_part(const Slice& slice, size_t width) const;
  static absl::Status advance(Shard& shard, Version version)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(shard.mutex);

  const int rank_;
  const int ranks_;
  mutable Mutex mutex_;
  uint64_t last_serial_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<uint64_t, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway::engine
