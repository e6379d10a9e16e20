// Accumulating, measuring and scaling gradients.
#pragma once

#include <absl/container/inlined_vector.h>

#include "engine/core.h"

namespace spillway::engine {

absl::StatusOr<std::shared_ptr<Tensor>> find_gradient(const Core& core, TensorId id);
// Null if the parameter has no gradient in this step.
absl::StatusOr<std::shared_ptr<Tensor>> present_gradient(Core& core, const Parameter& parameter);
// Whether that many bytes are all of a gradient of `elements`.
absl::Status check_whole(const Tensor& gradient, uint64_t elements, size_t bytes);

// Waits until the host has all of a gradient, and locks it. `status` refuses one that is leased.
class ABSL_SCOPED_LOCKABLE GradientLock {
 public:
  GradientLock(Core& core, Tensor& gradient) ABSL_EXCLUSIVE_LOCK_FUNCTION(gradient.mutex)
      : status_(core.await_downloads(gradient)), lock_(gradient.mutex) {
    status_.Update(check_unleased(gradient));
  }
  ~GradientLock() ABSL_UNLOCK_FUNCTION() = default;

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
  const MutexLock lock_;
};

// Changes all of a gradient a segment at a time, and sums the squares that this leaves there. It
// sums them by block, so the result is the same for any threads and any order of the segments.
//
// One thread holds the gradient's mutex throughout. Any threads may call `next`, `edit` and `fail`.
class Rewrite {
 public:
  // Edits a piece of the streams, and reports the squares of each block of the first.
  using Edit = absl::FunctionRef<void(const Piece&, double* sums)>;

  Rewrite(Core& core, Tensor& tensor, const Streams& streams);

  // Nothing at the end, or after a failure.
  std::optional<Segment> next();
  // With the calling thread's team.
  void edit(Segment segment, Edit edit, Stalls& stalls);
  void fail(const absl::Status& status);
  // A failure half way leaves values that mean nothing, and is the gradient's error from then on.
  absl::Status finish() ABSL_NO_THREAD_SAFETY_ANALYSIS;

 private:
  Core& core_;
  Tensor& tensor_;
  const Streams streams_;
  absl::InlinedVector<double, 32> sums_;
  Mutex mutex_;
  ReadAhead ahead_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

// The rewrite that adds one micro-batch to a gradient.
class Addition : public Rewrite {
 public:
  struct Target {
    Streams streams;
    DType dtype = DType::kFloat32;
    bool first = false;  // it has no values yet
  };
  // `is_use` is false if the order of uses has heard of this one already.
  static absl::StatusOr<Target> prepare(Core& core, Tensor& tensor, bool is_use)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

  Addition(Core& core, Tensor& tensor, const Target& target)
      : Rewrite(core, tensor, target.streams),
        dtype_(tensor.dtype),
        sum_dtype_(target.dtype),
        first_(target.first) {}

  // `values` are those of the segment alone.
  void add(Segment segment, const std::byte* values, Stalls& stalls);

 private:
  const DType dtype_;
  const DType sum_dtype_;
  const bool first_;
};

absl::Status accumulate(Core& core, Tensor& tensor, const std::byte* values)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

// `values` are those of the range alone.
absl::Status accumulate_part(Core& core, Tensor& tensor, Segment range, const std::byte* values)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

// Lets go of the buffers. An update that reads them keeps them until it is done.
void reset_gradient(Tensor& tensor, bool present) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

// Multiplies the stored values by a scale that was only noted so far.
absl::Status apply_scale(Core& core, Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

// Of the stored values, without a scale that is still to be applied.
absl::StatusOr<double> sum_of_squares(Core& core, Tensor& tensor)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

// Makes `tensor.values` hold the true values, in the tensor's dtype.
absl::Status reveal_gradient(Core& core, Tensor& tensor)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

// After `tensor.values` were written by someone else.
void note_gradient_written(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

// The most exact form of the stored values.
struct StoredGradient {
  DType dtype;
  Stream stream;
};
StoredGradient stored_gradient(Core& core, Tensor& tensor, Access access)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

}  // namespace spillway::engine
