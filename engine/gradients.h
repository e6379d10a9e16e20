// Accumulating, measuring and scaling gradients.
#pragma once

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

// `is_use` is false if the order of uses has heard of this one already. On a thread with a Team,
// `values` is called from any of its threads and in any order.
absl::Status accumulate(Core& core, Tensor& tensor, Source values, bool is_use)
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
