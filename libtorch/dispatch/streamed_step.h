// A step that an optimizer takes with its own code, within the budgets.
#pragma once

#include <deque>

#include "libtorch/dispatch/chains.h"
#include "libtorch/dispatch/step_listing.h"

namespace spillway::libtorch {

// While one exists, every operation of its thread is intercepted. What is made like a managed
// tensor starts out in the store. Any other result moves there once it has outlived a few newer
// ones, or the step, since it is then state and no temporary. Arithmetic runs in `Chains`.
//
// The optimizer may give work to other threads, and wake them in any way. So a thread that uses a
// tensor first runs what another thread's step has put off for it.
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
  // If the step has made that storage and it is still in ordinary memory, it stays there.
  void keep_in_place(const c10::StorageImpl* storage);
  void flush() override;
  // Call it at the end, also after an exception.
  void finish();

  // While another thread has one, a result of the step stays where it is.
  using Uses = std::vector<std::shared_ptr<const void>>;
  // Brings the tensors up to date with the steps of other threads.
  [[nodiscard]] static Uses catch_up(at::TensorList tensors);
  // For a tensor whose address this thread is about to take. If it is in ordinary memory, it stays.
  static void expose(const at::Tensor& tensor);

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  std::string name_for(c10::IntArrayRef sizes) const {
    return c10::str("state of ", optimizer_, " ", sizes);
  }

 private:
  struct Made {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    c10::ScalarType type;
    c10::DimVector sizes;
    bool is_shared = false;         // another thread has used it
    std::weak_ptr<const void> use;  // and still does
  };

  void share(at::TensorList tensors, Uses& uses);
  std::optional<Made> take_oldest(size_t spared, bool only_shared);
  void move_all_but(size_t newest, bool only_shared = false);

  const std::shared_ptr<Runtime> runtime_;
  const Runtime::Turn turn_;
  const std::string optimizer_;
  const bool counts_as_step_;
  std::unique_ptr<StepListing> listing_;  // its lock guards the chains and the moves
  Chains chains_{[this](const at::Tensor& made) { note_made(made); }};
  std::exception_ptr failure_;  // of arithmetic that another thread has run

  // An operation takes this one under its lease, which a chain may be waiting for.
  Mutex made_mutex_;
  std::deque<Made> made_ ABSL_GUARDED_BY(made_mutex_);
};

}  // namespace spillway::libtorch
