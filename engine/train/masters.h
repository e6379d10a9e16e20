// The fp32 masters of 16-bit weights, and what becomes of them when a caller writes the weights.
//
// An element keeps its master if it has the same value at the next step, whatever it has held in
// between. An fp16 master is stored whole, so the kernel sees whether it still rounds to its
// weight. A bf16 master is the weight and a remainder, so the weights that a write replaces are
// kept until that step, a block at a time, in `Tensor::replaced`.
#pragma once

#include "engine/schedule/host_copies.h"
#include "optim/master_format.h"

namespace spillway::engine {

enum class MastersAsOf { kNow, kLastStep };

// Safe from several threads. Callers have waited for the updates of the elements that they name.
class Masters {
 public:
  Masters(tier::TensorStore& store, const Schedule& schedule, const HostCopies& copies)
      : store_(store), schedule_(schedule), copies_(copies) {}

  optim::MasterFormat format_of(const Tensor& tensor) const {
    return {tensor.dtype, store_.settings().config.state};
  }
  // Gives weights the room for their masters, unless their dtype cannot be trained.
  absl::Status make_trainable(Tensor& tensor);
  // Folds the logs of those weights, so that what is stored beside them is current.
  absl::Status make_current(const Tensor& tensor, Segment range) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // What is stored beside the weights.
  Operand operand_of(const Tensor& tensor, Access access) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

  // Call it before those weights are written. If it fails, they may not be.
  absl::Status keep_replaced(Tensor& tensor, Segment range)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // Call it afterwards. It frees the blocks whose weights are as they were, and settles those for
  // which the drive has no room.
  void drop_unchanged(Tensor& tensor, Segment range) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // Clears the remainders of the weights that have changed, in all blocks that the range touches.
  absl::Status settle(Tensor& tensor, Segment range) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

  // Gives the stored form of those masters as `settle` would leave it, and changes nothing.
  absl::Status read_stored(Tensor& tensor, Segment range,
                           absl::FunctionRef<void(std::span<const std::byte>)> take)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  absl::Status read(Tensor& tensor, Segment range, MastersAsOf moment, float* masters)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // The weights are 16-bit and trainable. None of them changes.
  absl::Status write(Tensor& tensor, Segment range, const float* masters)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

 private:
  // The elements whose replaced weights are kept together, and those among them that are wanted.
  struct Block {
    Segment all;
    Segment wanted;
  };

  std::vector<Block> blocks_of(const Tensor& tensor, Segment range) const;
  absl::Status scan_block(Tensor& tensor, const Block& block, Operand masters, Access to_replaced,
                          tier::Visit visit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  absl::Status scan(Tensor& tensor, Segment range, tier::Visit visit)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  bool find_room(ReplacedWeights& replaced);

  tier::TensorStore& store_;
  const Schedule& schedule_;
  const HostCopies& copies_;

  // Room for the replaced weights of the largest tensor, which serves one write at a time.
  Mutex mutex_{LockLevel::kMasterRoom};
  uint64_t room_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<tier::Reservation> room_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace spillway::engine
