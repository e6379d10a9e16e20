// Offload::build: catches the tensors that a thread makes, and moves them into the store.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <deque>

#include "libtorch/managed_storage.h"

namespace spillway::libtorch {

// While one exists, every operation of its thread is intercepted.
//
// The newest tensors are left in ordinary memory for a moment. Code often fills a tensor through
// its data pointer right after making it, as `torch::tensor` does, and temporaries die unmoved.
class Building {
 public:
  Building(std::shared_ptr<Runtime> runtime, bool initializes);
  ~Building();
  Building(const Building&) = delete;
  Building& operator=(const Building&) = delete;

  // Null unless this thread is building.
  static Building* current();
  // For a tensor that this thread makes in the store now.
  static Purpose purpose_of(Role role);

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  bool initializes() const { return initializes_; }
  std::string name_for(c10::IntArrayRef sizes) { return c10::str("tensor ", count_++, " ", sizes); }

  // In place of filling the tensor with random values. It costs neither memory nor disk traffic.
  void leave_blank(const at::Tensor& tensor);
  // For a result that shares its storage with nothing else.
  void note_made(const at::Tensor& tensor);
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

  void move_oldest();

  const std::shared_ptr<Runtime> runtime_;
  const bool initializes_;
  Building* const outer_;
  const c10::impl::IncludeDispatchKeyGuard intercept_everything_;
  std::deque<Made> made_;
  size_t made_bytes_ = 0;
  size_t count_ = 0;
};

}  // namespace spillway::libtorch
