// Scales gradients by a note beside them, which their update applies.
#pragma once

#include "engine/train/gradients.h"

namespace spillway::engine {

// Those of some gradients that are present, each ready to take another scale.
class ScalableGradients {
 public:
  // A null gradient is left out.
  static absl::StatusOr<ScalableGradients> prepare(Gradients& gradients,
                                                   std::span<const TensorPtr> tensors);

  // Of their true values. One that was given twice counts twice, as it does in PyTorch.
  absl::StatusOr<double> sum_of_squares() const;
  void remove_duplicates();
  void scale(float factor) const;

 private:
  explicit ScalableGradients(Gradients& gradients) : gradients_(&gradients) {}

  Gradients* gradients_;
  std::vector<TensorPtr> tensors_;
};

}  // namespace spillway::engine
