// What the rest of this layer tells a micro-batch that takes turns with others. See
// libtorch/interleave/member.h for what it does with that.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <absl/functional/function_ref.h>

#include "spillway/types.h"

namespace c10 {
class OperatorHandle;
}  // namespace c10

namespace spillway::libtorch {

struct Runtime;

// Any of the functions that begin with `before`, and `run_operation`, may let the others run first.
class MicroBatch {
 public:
  // While one exists, the micro-batch hands over only if a result depends on it.
  using Hold = std::shared_ptr<const void>;

  // The one that this thread runs, or null.
  static MicroBatch* current() { return running; }

  // For an operation that no other has called. `run` is told whether any argument is tagged.
  virtual void run_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                             absl::FunctionRef<void(bool)> run) = 0;
  virtual Hold before_lease(at::TensorList tensors, Access access) = 0;
  virtual Hold before_recomputation() = 0;
  // For a change that no other may see. It waits until the earlier ones have ended, and then runs
  // to its own end.
  virtual void go_on_alone() = 0;
  // For a gradient that is added to outside its parameter's own node.
  virtual void before_adding_to_gradient(const at::Tensor& parameter) = 0;
  // For state that is no tensor, under a key that is no address. It `replaces` a tensor, or an
  // undefined one.
  virtual void before_change(uint64_t key, const at::Tensor& replaces) = 0;

  // As add_to_gradient, for dense values in the gradient's order. False if the caller has to do it.
  virtual bool sum_on_device(const at::Tensor& part, const at::Tensor& values, bool lends) = 0;
  // Gives a gradient what has been summed for it.
  virtual void end_sum(const at::Tensor& gradient) = 0;

  // How much of what is saved may stay outside that store, where no setting says. Nothing if all.
  virtual std::optional<uint64_t> activation_allowance(const Runtime& runtime) const = 0;
  virtual void note_saved(uint64_t bytes) = 0;
  // About the most of those that a micro-batch needs back in one turn.
  virtual uint64_t turn_bytes() const = 0;
  virtual size_t index() const = 0;

 protected:
  ~MicroBatch() = default;

  static inline thread_local MicroBatch* running = nullptr;
};

}  // namespace spillway::libtorch
