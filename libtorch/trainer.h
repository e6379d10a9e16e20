// An optimizer's parameters as the engine sees them.
#pragma once

#include <absl/container/node_hash_map.h>
#include <torch/optim/optimizer.h>

#include "libtorch/catcher.h"
#include "libtorch/gradients.h"
#include "spillway/checkpoint.h"

namespace spillway::libtorch {

struct TensorGroup {
  std::span<const at::Tensor> parameters;
  AdamOptions options;
};

// Checks their options.
std::vector<TensorGroup> translate(const std::vector<torch::optim::OptimizerParamGroup>& groups);

// Users may change groups, freeze, thaw, convert and reload parameters at any time, so each call
// starts by looking at every parameter as it is now.
class Trainer {
 public:
  Trainer(std::shared_ptr<Runtime> runtime, std::span<const TensorGroup> groups);
  ~Trainer();
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  // As of the last call.
  std::vector<at::Tensor> parameters() const;
  void unscale_grad(std::span<const TensorGroup> groups, double loss_scale);
  double clip_grad_norm(std::span<const TensorGroup> groups, double max_norm);
  void step(std::span<const TensorGroup> groups);
  bool last_step_skipped() const { return skipped_; }

  Engine& engine() const { return runtime_->engine; }
  // Each is named by its parameter's place among all the groups. Given the sorted names that a
  // checkpoint has, it gives just those, and makes the ones that frozen parameters lack.
  std::vector<SavedState> states(std::span<const TensorGroup> groups,
                                 const std::vector<std::string>* saved);
  // Once those are loaded, the others start again.
  void keep_only(std::span<const SavedState> loaded);

 private:
  struct Slot {
    Slot(Engine& owner, at::Tensor tensor) : engine(owner), parameter(std::move(tensor)) {}
    ~Slot() { engine.remove(state); }
    Slot(const Slot&) = delete;
    Slot& operator=(const Slot&) = delete;

    Engine& engine;
    const at::Tensor parameter;
    std::shared_ptr<GradientCatcher> catcher;
    StateId state = StateId::kNone;
    // The layout of the moments.
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    bool stepped = false;
    uint64_t seen_in = 0;
  };

  // The arguments of one call of the engine.
  struct Roll {
    std::vector<Parameter> parameters;
    std::vector<size_t> group_ends;
    std::vector<Slot*> with_gradient;
    // Gradients that are not the engine's, each with the managed copy that stands in for it.
    std::vector<std::pair<at::Tensor, at::Tensor>> copied;
  };

  std::vector<ManagedStorage*> adopt(std::span<const TensorGroup> groups);
  void prepare(Slot& slot, const ManagedStorage& weights, bool amsgrad);
  Roll call_roll(std::span<const TensorGroup> groups);
  void warn_of_old_graphs();

  const std::shared_ptr<Runtime> runtime_;
  absl::node_hash_map<const c10::TensorImpl*, Slot> slots_;
  uint64_t round_ = 0;
  bool skipped_ = false;
  bool warned_ = false;
};

}  // namespace spillway::libtorch
