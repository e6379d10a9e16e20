// Gives managed tensors data pointers for code that goes around the dispatcher.
#pragma once

#include "libtorch/autograd/gradient_hook.h"
#include "libtorch/dispatch/streamed_step.h"
#include "libtorch/storage/managed_storage.h"
#include "libtorch/storage/micro_batch.h"

namespace spillway::libtorch {

// What a lease keeps besides bytes.
struct Holds {
  std::vector<GradientHook::NodePtr> nodes;
  MicroBatch::Hold turn;
  StreamedStep::Uses results_of_steps;
};

// For a caller that says what it will do with them.
class KernelLease {
 public:
  KernelLease(at::TensorList read, at::TensorList written);

 private:
  std::array<Holds, 2> holds_;
  StorageLease lease_;
};

// For a kernel that says nothing. It works on copies, so that weights which it only reads need not
// be written back. A tensor that is used in tiles gets no pointer.
class ScratchLease {
 public:
  explicit ScratchLease(at::TensorList tensors);
  ~ScratchLease() { close(); }
  ScratchLease(const ScratchLease&) = delete;
  ScratchLease& operator=(const ScratchLease&) = delete;

  // Stores the copies that have changed. On a GPU it waits for the kernel to learn which.
  void finish();

 private:
  struct Copy {
    at::Tensor original;  // all the bytes of a storage
    at::Tensor scratch;
  };
  // Returns the copies, which the storages no longer show.
  std::vector<Copy> close();

  const StepScope::Pause pause_;  // so that what the kernel makes has its pointer too
  Holds holds_;
  std::vector<Copy> copies_;
};

}  // namespace spillway::libtorch
