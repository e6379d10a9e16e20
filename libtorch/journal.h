// Undoes what a stretch of code does to tensors and generators that were there before it.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <absl/container/flat_hash_set.h>

namespace spillway::libtorch {

// The default generators of the CPU and of some devices, as they were at one moment.
class RandomState {
 public:
  explicit RandomState(const std::vector<c10::Device>& devices);
  void restore() const;
  // The CPU's first. `restore` sets what these tensors then hold.
  const std::vector<std::pair<at::Generator, at::Tensor>>& states() const { return states_; }

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

// While one exists, every operation of its thread is intercepted, and each older storage is copied
// before it is first written. Parameters' managed gradients are left out.
class Journal {
 public:
  // Calls `body` and then undoes its writes and its draws, even if it throws.
  static void run(const std::vector<c10::Device>& devices, const std::function<void()>& body);
  // Null unless this thread keeps one.
  static Journal* current();

  void before_write(const at::Tensor& tensor);
  void note_made(const at::Tensor& tensor);

 private:
  void undo() const;

  Journal* const outer_ = current();
  // An older storage that is still alive cannot have the address of a newer one.
  absl::flat_hash_set<const c10::StorageImpl*> ignored_;
  std::vector<std::pair<at::Tensor, at::Tensor>> originals_and_copies_;
};

}  // namespace spillway::libtorch
