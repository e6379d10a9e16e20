// The state of one of LibTorch's own optimizers as named tensors, which a checkpoint can stream.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "libtorch/files/saved_form.h"
#include "spillway/safetensors.h"

namespace spillway::libtorch {

// A tensor is named "PLACE-FIELD", by its parameter's place among all the groups. One more has the
// groups' learning rates, and is named after the kind of state and the sizes of the groups. Their
// other options are in "options".
class SavedState {
 public:
  // For a save. It has the optimizer's own tensors.
  explicit SavedState(torch::optim::Optimizer& optimizer);
  // For a load of that part. It has new tensors to be filled, and throws if they would not fit.
  SavedState(torch::optim::Optimizer& optimizer, const std::string& part,
             std::span<const StoredTensor> saved, const SavedOrders& orders);

  torch::nn::Module& tensors() { return tensors_; }
  // Once they are filled, they become the optimizer's state.
  void give_back() const;

 private:
  std::string name_of_rates() const;

  torch::optim::Optimizer& optimizer_;
  std::vector<at::Tensor> parameters_;
  torch::nn::Module tensors_;
};

}  // namespace spillway::libtorch
