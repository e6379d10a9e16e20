// Undoes what a stretch of code does to tensors and generators that were there before it.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <absl/container/flat_hash_set.h>

#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {

// Generators as they were at one moment.
class RandomState {
 public:
  // The default ones of the CPU and of those devices.
  explicit RandomState(const std::vector<c10::Device>& devices);
  // Does nothing if it has that one.
  void add(const at::Generator& generator);
  void restore() const;
  // The CPU's first. `restore` sets what these tensors then hold.
  const std::vector<std::pair<at::Generator, at::Tensor>>& states() const { return states_; }

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

// While one records, every operation of its thread is intercepted, and each older storage is copied
// before it is first written.
class Journal {
 public:
  enum class Scope {
    kValues,  // but for those of parameters' managed gradients
    // Also which memory each tensor has, and which gradient. Backward then runs on this thread.
    kTensors,
  };

  Journal(const std::vector<c10::Device>& devices, Scope scope) : scope_(scope), random_(devices) {}

  void record(const std::function<void()>& body);
  // Puts back what was there before. Another journal that is recording hears of that.
  void undo() const;
  // Records `body` and then undoes it, even if it throws.
  void rehearse(const std::function<void()>& body);

  // The innermost that this thread keeps, or null. It passes what it hears on to the others.
  static Journal* current();
  // Makes another thread's journal, or none, this thread's. The two must not run at the same time.
  static void share(Journal* journal);
  void before_write(const at::Tensor& tensor);
  // Before it gets other memory, sizes or strides.
  void before_assignment(const at::Tensor& tensor);
  void note_argument(const c10::IValue& argument);
  void note_made(const at::Tensor& tensor);

 private:
  using Earlier = absl::flat_hash_map<const c10::TensorImpl*, std::pair<WeakTensor, at::Tensor>>;

  const Scope scope_;
  const uint64_t birth_ = ManagedStorage::next_moment();
  RandomState random_;
  Journal* outer_ = nullptr;
  // An older storage that is still alive cannot have the address of a newer one.
  absl::flat_hash_set<const c10::StorageImpl*> made_, copied_;
  std::vector<std::pair<at::Tensor, at::Tensor>> originals_and_copies_;
  Earlier data_, gradients_;
};

}  // namespace spillway::libtorch
