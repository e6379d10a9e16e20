// This rank's shares of what all ranks have together, and what the others may do to them.
#pragma once

#include "engine/core.h"
#include "engine/round.h"

namespace spillway::engine {

// A tensor or an optimizer state.
struct Share {
  Slice slice(Segment elements, Slice::Array array = Slice::kValues) const;
  // Those of the elements that this rank has, as its own tensor counts them.
  Segment own(Segment elements, int rank) const {
    return {spread.before(rank, elements.begin), spread.before(rank, elements.end)};
  }

  uint64_t serial = 0;
  Spread spread;  // of elements
  std::shared_ptr<Tensor> tensor;
  BufferPtr values;  // the tensor's, whose mutex is held while its update is awaited
  StateId state = StateId::kNone;
  std::atomic<bool> removed = false;  // by this rank

  // The mean of the ranks' gradients, of the latest version that any has sent.
  Mutex mutex;
  TensorId mean ABSL_GUARDED_BY(mutex) = TensorId::kNone;
  Version version ABSL_GUARDED_BY(mutex);
  bool discarded ABSL_GUARDED_BY(mutex) = false;

  // The last that this rank has started, under the mutex of Ranks. Its steps are the weights'.
  Version started;
};
using SharePtr = std::shared_ptr<Share>;

// Safe from several threads.
class Shares {
 public:
  Shares(Engine local, int rank, int ranks)
      : local_(std::move(local)), core_(Inside::core(local_)), rank_(rank), ranks_(ranks) {}

  absl::Status health() const { return core_.health(); }
  // Gives it the next serial.
  void add(const SharePtr& share);
  // A rank has no more use for it. It goes once none has.
  void retire(uint64_t serial);

  // The bytes of these three are this rank's part of the slice.
  absl::Status read(const Slice& slice, std::span<std::byte> bytes);
  absl::Status write(const Slice& slice, std::span<const std::byte> bytes);
  // To the gradient.
  absl::Status add(const Slice& slice, std::span<const std::byte> bytes);
  // Nothing if all ranks have removed it.
  std::optional<DType> dtype_of(const Slice& slice) const;

  // The share's gradient, with that version's values. It fails if they are gone.
  absl::StatusOr<TensorId> gradient(Share& share, Version version);
  // Frees that version's values.
  void discard(Share& share, Version version);

 private:
  SharePtr find(uint64_t serial) const;
  absl::Status read_values(Tensor& tensor, uint64_t offset_bytes, std::span<std::byte> bytes);
  absl::Status advance(Share& share, Version version) ABSL_EXCLUSIVE_LOCKS_REQUIRED(share.mutex);

  struct Entry {
    SharePtr share;
    int retirements = 0;
  };

  Engine local_;
  Core& core_;
  const int rank_;
  const int ranks_;
  mutable Mutex mutex_;
  uint64_t last_serial_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<uint64_t, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway::engine
