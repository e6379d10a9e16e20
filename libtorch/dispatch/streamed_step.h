// A step that an optimizer takes with its own code, within the budgets.
#pragma once

#include <deque>

#include "libtorch/dispatch/chains.h"

namespace spillway::libtorch {

// While one exists, every operation of its thread is intercepted. What is made like a managed
// tensor starts out in the store. Any other result moves there once it has outlived a few newer
// ones, or the step, since it is then state and no temporary. Arithmetic runs in `Chains`.
class StreamedStep final : public StepScope {
 public:
  // Null if none of the parameters is managed. `optimizer` is the name for messages. One that does
  // not count as a step only makes or loads state.
  static std::unique_ptr<StreamedStep> begin(const std::string& optimizer,
                                             at::TensorList parameters, bool counts_as_step);
  StreamedStep(std::shared_ptr<Runtime> runtime, std::string optimizer, bool counts_as_step,
               TensorId weights);
  ~StreamedStep();
  StreamedStep(const StreamedStep&) = delete;
  StreamedStep& operator=(const StreamedStep&) = delete;

  static StreamedStep* current() { return static_cast<StreamedStep*>(StepScope::current()); }

  // Takes in state that is in ordinary memory, because it is older than the step.
  void adopt(at::TensorList state);
  // Returns the results of an operation that is put off. Otherwise its tensors are up to date.
  Results before(const Invocation& call, c10::DispatchKeySet keys);
  // For a result that shares its storage with nothing else.
  void note_made(const at::Tensor& tensor);
  void flush() override;
  void expose(const at::Tensor& tensor) override;
  // Call it at the end, also after an exception.
  void finish();

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  std::string name_for(c10::IntArrayRef sizes) const {
    return c10::str("state of ", optimizer_, " ", sizes);
  }

 private:
  struct Made {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    c10::ScalarType type;
    c10::DimVector sizes;
  };

  void move_all_but(size_t newest);

  const std::shared_ptr<Runtime> runtime_;
  const Runtime::Turn turn_;
  const std::string optimizer_;
  const bool counts_as_step_;
  std::deque<Made> made_;
  Chains chains_{[this](const at::Tensor& made) { note_made(made); }};
};

}  // namespace spillway::libtorch
