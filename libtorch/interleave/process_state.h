// What LibTorch keeps once for the whole process, and each micro-batch needs for itself: the random
// generators, the choice of kernels, autocast's cache, and which parameters are frozen.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "libtorch/autograd/journal.h"

namespace spillway::libtorch {

// A micro-batch draws from the caller's generators until it first uses a weight. All do that in
// order, so noise that is drawn beforehand is the plain loop's. There it forks: from then on it has
// generators of its own, whose seeds follow from the caller's state and its index. So no number
// depends on who takes turns with whom. Not thread-safe.
class ProcessState {
 public:
  explicit ProcessState(std::vector<c10::Device> devices);

  // Around each turn.
  void enter(size_t index);
  void leave(size_t index);
  // Before its first use of a weight, and before each recomputation of that use.
  void fork(size_t index);
  // From now on, freezing or thawing it holds only for the micro-batch that does so.
  void note_parameter(const at::Tensor& parameter);
  // After its last turn.
  void end(size_t index);
  // Gives the caller its generators back. Those that a fork has drawn from have moved on.
  void finish();

 private:
  struct Kernels {
    Kernels();
    void restore() const;

    bool cudnn;
    bool flash_attention;
    bool efficient_attention;
    bool math_attention;
    bool cudnn_attention;
  };
  struct Own {
    Kernels kernels;
    std::vector<uint64_t> first_seeds;
    // All three are set once it has forked.
    std::optional<RandomState> before_fork;
    std::optional<RandomState> after_fork;
    std::optional<RandomState> random;
    std::vector<bool> requires_grad;  // of the parameters that had been noted by its last turn
  };

  const std::vector<c10::Device> devices_;
  Kernels kernels_;
  RandomState random_;
  std::vector<bool> drawn_from_;
  absl::flat_hash_map<size_t, Own> own_;
  // Those of the present group, with whether each required a gradient when it was first seen.
  std::vector<std::pair<WeakTensor, bool>> parameters_;
  absl::flat_hash_set<const c10::TensorImpl*> noted_;
};

}  // namespace spillway::libtorch
