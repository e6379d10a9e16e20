#include "engine/train/clipping.h"

#include <algorithm>
#include <cmath>

#include "core/status.h"

namespace spillway::engine {
namespace {

// Such a scale rounds nothing, so it may be put off behind another.
bool is_exact(const Tensor& gradient, float scale) {
  int exponent = 0;
  return scale == 1 || (gradient.dtype != DType::kFloat16 && std::frexp(scale, &exponent) == 0.5F);
}

}  // namespace

absl::StatusOr<ScalableGradients> ScalableGradients::prepare(Gradients& gradients,
                                                             std::span<const TensorPtr> tensors) {
  ScalableGradients prepared(gradients);
  for (const TensorPtr& tensor : tensors) {
    if (!tensor) continue;
    SPILLWAY_ASSIGN_OR_RETURN(const bool present, gradients.is_present(*tensor));
    if (!present) continue;
    Tensor& gradient = *prepared.tensors_.emplace_back(tensor);
    const MutexLock lock(gradient.mutex);
    if (!is_exact(gradient, gradient.gradient.scale))
      SPILLWAY_RETURN_IF_ERROR(gradients.apply_scale(gradient));
  }
  return prepared;
}

absl::StatusOr<double> ScalableGradients::sum_of_squares() const {
  double total = 0;
  for (const TensorPtr& tensor : tensors_) {
    Tensor& gradient = *tensor;
    const MutexLock lock(gradient.mutex);
    SPILLWAY_ASSIGN_OR_RETURN(const double squares, gradients_->sum_of_squares(gradient));
    total += squares * gradient.gradient.scale * gradient.gradient.scale;
  }
  return total;
}

void ScalableGradients::remove_duplicates() {
  std::ranges::sort(tensors_);
  tensors_.erase(std::ranges::unique(tensors_).begin(), tensors_.end());
}

void ScalableGradients::scale(float factor) const {
  for (const TensorPtr& tensor : tensors_) {
    const MutexLock lock(tensor->mutex);
    tensor->gradient.scale *= factor;
  }
}

}  // namespace spillway::engine
