// A step that an optimizer takes with its own code, within the budgets.
#pragma once

#include <deque>
#include <thread>

#include "libtorch/dispatch/chains.h"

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

  static bool any_on_other_threads();
  // Brings the tensors up to date with the steps of other threads.
  static void catch_up(at::TensorList tensors);
  // For a tensor whose address this thread is about to take. If it is in ordinary memory, it stays.
  static void expose(const at::Tensor& tensor);
  // How a thread waits for another one's work on a step. Python lets go of its lock meanwhile.
  static inline void (*wait)(absl::FunctionRef<void()>) = [](absl::FunctionRef<void()> blocked) {
    blocked();
  };

  // It guards a step, and outlasts it for the other threads that have found it.
  struct Handle {
    std::unique_lock<std::recursive_mutex> lock();

    StreamedStep* step;
    const std::thread::id thread = std::this_thread::get_id();
    std::recursive_mutex mutex;
  };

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

  static void each_on_other_threads(absl::FunctionRef<void(StreamedStep&)> visit);
  void share(at::TensorList tensors);
  void move_all_but(size_t newest);

  const std::shared_ptr<Runtime> runtime_;
  const Runtime::Turn turn_;
  const std::string optimizer_;
  const bool counts_as_step_;
  const std::shared_ptr<Handle> handle_ = std::make_shared<Handle>(this);
  std::deque<Made> made_;
  std::deque<Made> shared_;     // another thread may be using these, so they move only at the end
  std::exception_ptr failure_;  // of arithmetic that another thread has run
  Chains chains_{[this](const at::Tensor& made) { note_made(made); }};
};

}  // namespace spillway::libtorch
