// An optimizer's parameters as the engine sees them.
#pragma once

#include <absl/container/node_hash_map.h>
#include <torch/optim/adamw.h>

#include "libtorch/adoption.h"
#include "libtorch/catcher.h"
#include "libtorch/gradients.h"
#include "libtorch/moments.h"

namespace spillway::libtorch {

struct TensorGroup {
  std::span<const at::Tensor> parameters;
  AdamOptions options;
};

// Checks their options.
std::vector<TensorGroup> translate(const std::vector<torch::optim::OptimizerParamGroup>& groups);

// Users may change groups, freeze, thaw, convert and reload parameters at any time, so each call
// starts by looking at every parameter as it is now. Callers hold the runtime's turn.
//
// As in LibTorch, a parameter has an entry in its optimizer's `state()` from its first step on.
// That entry owns its moments, so they last until it is erased, and the parameter then starts
// again.
class Trainer {
 public:
  using MomentsPtr = std::shared_ptr<Moments>;
  // A parameter's place among all the groups, with moments that are or will be its own.
  struct Member {
    size_t index;
    at::Tensor parameter;
    MomentsPtr moments;
  };

  Trainer(std::shared_ptr<Runtime> runtime, torch::optim::Optimizer& owner);
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  torch::optim::Optimizer& owner() const { return *owner_; }
  void move_to(torch::optim::Optimizer& owner) { owner_ = &owner; }
  // As of the last call.
  std::vector<at::Tensor> parameters() const;
  // Moves the parameters of a new group into the store, without looking at the others.
  void adopt_group(const TensorGroup& group);

  void unscale_grad(double loss_scale);
  double clip_grad_norm(double max_norm);
  void step();
  bool last_step_skipped() const { return skipped_; }

  // Null unless the parameter has an entry.
  MomentsPtr moments_of(const at::Tensor& parameter) const;
  // Gives it an entry with those, or erases its entry if they are null.
  void set_moments(const at::Tensor& parameter, MomentsPtr moments);
  // Erases its entry, and returns moments that have taken no step.
  MomentsPtr new_moments(const at::Tensor& parameter);

  // The parameters that have moments, whether or not they have taken a step.
  std::vector<Member> members();
  // Moments into which the state of those places can be loaded. It changes no value.
  std::vector<Member> members_to_load(const std::set<size_t>& places);
  // Once those are loaded, the others start again.
  void keep_only(std::span<const Member> loaded);

 private:
  struct Slot {
    at::Tensor parameter;
    std::shared_ptr<GradientCatcher> catcher;
    MomentsPtr moments;
    bool has_entry = false;
    uint64_t seen_in = 0;
  };

  // The arguments of one call of the engine.
  struct Roll {
    std::vector<Parameter> parameters;
    std::vector<size_t> group_ends;
    // Each keeps its gradient, whatever another thread does.
    std::vector<std::pair<Slot*, at::Tensor>> with_gradient;
    // Gradients that are not the engine's, each with the managed copy that stands in for it.
    std::vector<std::pair<at::Tensor, at::Tensor>> copied;
  };

  // For a load, which replaces moments that no longer fit.
  enum class Misfits { kRefused, kKept };
  // Returns the storages that stay mirrored.
  std::vector<ManagedStorage*> adopt(std::span<const TensorGroup> groups,
                                     Misfits misfits = Misfits::kRefused);
  void enlist(Adoption& adoption, const at::Tensor& parameter, size_t index, bool amsgrad,
              Misfits misfits);
  void follow_entry(Slot& slot) const;
  void prepare(Slot& slot, bool amsgrad);
  Roll call_roll(std::span<const TensorGroup> groups);
  void warn_of_old_graphs();

  const std::shared_ptr<Runtime> runtime_;
  torch::optim::Optimizer* owner_;
  absl::node_hash_map<const c10::TensorImpl*, Slot> slots_;
  uint64_t round_ = 0;
  bool skipped_ = false;
  bool warned_ = false;
};

}  // namespace spillway::libtorch
