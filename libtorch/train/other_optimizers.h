// Optimizers that step with their own code: those of LibTorch, and users' own.
#pragma once

#include <torch/optim/optimizer.h>

#include <map>
#include <variant>

namespace spillway::libtorch {

// The state of one parameter in one of LibTorch's optimizers, by the names that it has there.
struct StateFields {
  std::map<std::string, at::Tensor*> tensors;  // some may be undefined
  int64_t* step = nullptr;
};

// Empty for LBFGS, and for a class that is not LibTorch's.
StateFields fields_of(torch::optim::OptimizerParamState& state);
// Null for those.
std::unique_ptr<torch::optim::OptimizerParamState> new_state_for(
    const torch::optim::Optimizer& optimizer);
// All but the learning rate, in the order of their declarations, for an optimizer with such state.
using OptionField = std::variant<double*, bool*>;
std::vector<OptionField> fields_of(torch::optim::OptimizerOptions& options);
std::string name_of_class(const torch::optim::Optimizer& optimizer);

// Moves the state of an optimizer whose parameters are managed into the store.
void manage_state(torch::optim::Optimizer& optimizer);
// The steps of a plan work on copies of the entries of `state()`. Call it when the plan has ended.
void forget_rehearsed_states();

}  // namespace spillway::libtorch
