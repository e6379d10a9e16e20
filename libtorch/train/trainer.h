// An optimizer's parameters as the engine sees them.
#pragma once

#include <absl/container/node_hash_map.h>

#include "libtorch/autograd/gradient_hook.h"
#include "libtorch/storage/adoption.h"
#include "libtorch/storage/gradients.h"
#include "libtorch/train/options.h"
#include "libtorch/train/stored_state.h"

namespace spillway::libtorch {

// Users may change groups, freeze, thaw, convert and reload parameters at any time, so each call
// starts by looking at every parameter as it is now. Callers hold the runtime's turn.
//
// As in LibTorch, a parameter has an entry in its optimizer's `state()` from its first step on.
// That entry owns its state, so that lasts until it is erased, and the parameter then starts
// again.
class Trainer {
 public:
  using StatePtr = std::shared_ptr<StoredState>;
  // A parameter's place among all the groups, with a state that is or will be its own.
  struct Member {
    size_t index;
    at::Tensor parameter;
    StatePtr state;
  };

  Trainer(std::shared_ptr<Runtime> runtime, torch::optim::Optimizer& owner);
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  torch::optim::Optimizer& owner() const { return *owner_; }
  void move_to(torch::optim::Optimizer& owner) { owner_ = &owner; }
  RuleKind rule() const;
  // As of the last call.
  std::vector<at::Tensor> parameters() const;
  // Moves the parameters of a new group into the store, without looking at the others.
  void adopt_group(const TensorGroup& group);

  void unscale_grad(double loss_scale);
  double clip_grad_norm(double max_norm);
  // The same for any parameters that the runtime's optimizers have between them. Nothing, having
  // done nothing, if one that is trained has none.
  static std::optional<double> clip_grad_norm(Runtime& runtime, at::TensorList parameters,
                                              double max_norm);
  void step();
  bool last_step_skipped() const { return skipped_; }

  // Null unless the parameter has an entry.
  StatePtr state_of(const at::Tensor& parameter) const;
  // Gives it an entry with that state, or erases its entry if that is null.
  void set_state(const at::Tensor& parameter, StatePtr state);
  // Erases its entry, and returns a state that has taken no step.
  StatePtr new_state(const at::Tensor& parameter);

  // The parameters that have a state, whether or not it has taken a step.
  std::vector<Member> members();
  // The states into which those of these places can be loaded. It changes no value.
  std::vector<Member> members_to_load(const std::set<size_t>& places);
  // Once those are loaded, the others start again.
  void keep_only(std::span<const Member> loaded);

 private:
  struct Slot {
    at::Tensor parameter;
    GradientHook::NodePtr node;
    StatePtr state;
    bool has_entry = false;
    uint64_t seen_in = 0;
  };

  // The arguments of one call of the engine.
  struct Arguments {
    std::vector<Parameter> parameters;
    std::vector<size_t> group_ends;
    // Each keeps its gradient, whatever another thread does.
    std::vector<std::pair<Slot*, at::Tensor>> with_gradient;
    // Gradients that are not the engine's, each with the managed copy that stands in for it.
    std::vector<std::pair<at::Tensor, at::Tensor>> copied;
  };

  // For a load, which replaces a state that no longer fits.
  enum class Misfits { kRefused, kKept };
  // Returns the storages that stay mirrored.
  std::vector<ManagedStorage*> adopt(std::span<const TensorGroup> groups,
                                     Misfits misfits = Misfits::kRefused);
  void enlist(Adoption& adoption, const at::Tensor& parameter, size_t index,
              const RuleOptions& options, Misfits misfits);
  void follow_entry(Slot& slot) const;
  void prepare(Slot& slot, const RuleOptions& options);
  Arguments arguments_for(std::span<const TensorGroup> groups);
  static double clip(Engine& engine, const Arguments& arguments, double max_norm);
  void warn_of_old_graphs();

  const std::shared_ptr<Runtime> runtime_;
  torch::optim::Optimizer* owner_;
  absl::node_hash_map<const c10::TensorImpl*, Slot> slots_;
  uint64_t round_ = 0;
  bool skipped_ = false;
  bool warned_ = false;
  bool announced_ = false;
};

}  // namespace spillway::libtorch
