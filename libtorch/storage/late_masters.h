// The masters that a checkpoint has for weights which could not take them as they were loaded.
//
// An ordinary weight has no place for its master. So the checkpoint stays open for it, and the
// master is read once the weight is managed.
#pragma once

#include <ATen/core/Tensor.h>

#include "spillway/checkpoint.h"

namespace spillway::libtorch {

struct SavedMasters {
  std::shared_ptr<const CheckpointReader> reader;
  std::string part;
  int rank = 0;
  std::string name;
  std::vector<int64_t> strides;  // the order in which they are stored
};

// Gives each tensor its masters, now if it is managed and otherwise when it becomes so.
void give_masters(const std::vector<std::pair<at::Tensor, SavedMasters>>& all);

bool has_late_masters(const at::Tensor& tensor);
// For managed tensors that have them.
void restore_late_masters(at::TensorList tensors);
// Closes the checkpoints whose weights are gone, or have been written since.
void forget_outdated_masters();

}  // namespace spillway::libtorch
