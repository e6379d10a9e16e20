// Accumulates, measures and scales the gradients that this process stores.
#pragma once

#include "engine/schedule/host_copies.h"
#include "engine/train/lookahead.h"
#include "tier/host/value_source.h"

namespace spillway::engine {

// A gradient is measured as it is written, while each piece is in the cache. Its squares are summed
// by block and in order, so the norm is the same for any threads and any way of handing it in.
// Safe from several threads.
class Gradients {
 public:
  // How an addition counts in the record of uses.
  enum class Recording { kAsUse, kRecordedAlready, kNone };
  // The most exact form of the stored values.
  struct Stored {
    DType dtype;
    Operand operand;
  };

  Gradients(tier::TensorStore& store, Schedule& schedule, const HostCopies& copies,
            Lookahead& lookahead)
      : store_(store), schedule_(schedule), copies_(copies), lookahead_(lookahead) {}

  // Waits until the host has all of it. False if it has no values in this step, and an error if it
  // is leased.
  absl::StatusOr<bool> is_present(const Tensor& tensor) const;
  // Adds one micro-batch's values to those elements.
  absl::Status accumulate(Tensor& tensor, Segment range, tier::ValueSource& values,
                          Recording recording) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // Makes a sum of micro-batches, in its own dtype or in fp32, all of its values. The use has been
  // recorded.
  absl::Status replace(Tensor& tensor, DType dtype, tier::ValueSource& sum)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // Multiplies the stored values by a scale that was only noted so far.
  absl::Status apply_scale(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // Of the stored values, without a scale that is still to be applied.
  absl::StatusOr<double> sum_of_squares(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // Makes `tensor.values` hold the true values, in the tensor's dtype.
  absl::Status reveal(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // This gives a gradient of zeros its buffer.
  Stored stored(Tensor& tensor, Access access) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

  // Lets go of the buffers. An update that reads them keeps them until it is done.
  static void reset(Tensor& tensor, bool present) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // Waits until no update reads the stored values, which may then change.
  absl::Status await_readers(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // Call it after someone else has written `tensor.values`.
  static void note_written(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // Call it once that many elements have been handed in, and nobody is writing any.
  void note_added(Tensor& tensor, uint64_t elements, Tick next_use)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

 private:
  struct Change;

  absl::Status add(Tensor& tensor, Segment range, DType dtype, tier::ValueSource& values,
                   Recording recording) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  Operand begin_sum(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  absl::Status rewrite(Tensor& tensor, const Change& change, tier::ValueSource& values)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

  tier::TensorStore& store_;
  Schedule& schedule_;
  const HostCopies& copies_;
  Lookahead& lookahead_;
};

}  // namespace spillway::engine
