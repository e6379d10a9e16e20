// Offload::build: catches the tensors that a thread makes, and moves them into the store.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <deque>

#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {

// Smaller results are scalars and the like. Those that end up in the module are managed with it.
inline constexpr size_t kMinMovedBytes = Bytes::kib(1).count();

// While one exists, every operation of its thread is intercepted.
//
// The newest tensors are left in ordinary memory for a moment. Code often fills a tensor through
// its data pointer right after making it, as `torch::tensor` does, and temporaries die unmoved.
//
// What it moves is this rank's own, until it turns out to be a parameter.
class Building {
 public:
  // A module of LibTorch's does not say when it gets a parameter. With `finds_parameters`, a new
  // tensor that comes to require a gradient counts as one.
  Building(std::shared_ptr<Runtime> runtime, bool initializes, bool finds_parameters);
  ~Building();
  Building(const Building&) = delete;
  Building& operator=(const Building&) = delete;

  // Null unless this thread is building.
  static Building* current();

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  bool initializes() const { return initializes_; }
  std::string name_for(c10::IntArrayRef sizes) { return c10::str("tensor ", count_++, " ", sizes); }

  // In place of a random fill, whose first argument is the tensor. It costs neither memory nor disk
  // traffic. False if it has to be done now.
  bool defer(const c10::OperatorHandle& fill, c10::ArrayRef<c10::IValue> arguments);
  // For a result that shares its storage with nothing else.
  void note_made(const at::Tensor& tensor);
  // Has the ranks share it, soon. They all call it together.
  void note_parameter(const at::Tensor& parameter);
  // Moves all but the newest tensors. Call it between operations.
  void move_older();
  void finish();

 private:
  struct Made {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    c10::ScalarType type;
    size_t bytes;
    std::string name;
  };

  // Takes it off the list. Nothing unless it is there.
  std::optional<Made> take_made(const at::Tensor& tensor);
  void move_oldest();
  void share_oldest();

  const std::shared_ptr<Runtime> runtime_;
  const bool initializes_;
  const bool finds_parameters_;
  Building* const outer_;
  const c10::impl::IncludeDispatchKeyGuard intercept_everything_;
  std::deque<Made> made_;
  size_t made_bytes_ = 0;
  size_t count_ = 0;

  // These are empty without other ranks.
  std::deque<WeakTensor> newest_;
  std::deque<Made> parameters_;  // that are not shared yet
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> shared_;
};

// Whether the ranks share that tensor of a module.
bool is_shared_with_module(const at::Tensor& tensor, bool is_parameter);

}  // namespace spillway::libtorch
