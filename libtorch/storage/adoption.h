// Moves ordinary tensors into the store, refusing before anything has moved.
#pragma once

#include <absl/container/flat_hash_set.h>

#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {

// "parameter 3 [128, 64]", for a tensor whose name is not known.
std::string describe(const char* kind, size_t index, const at::Tensor& tensor);

// Whether its elements are in its own storage, at its strides.
bool is_dense(const at::Tensor& tensor);
// Throws unless the store can take it.
void check_dense(const at::Tensor& tensor, const std::string& name);

// Unless it is committed, the tensors that it enrolled become ordinary again.
class Adoption {
 public:
  explicit Adoption(std::shared_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}
  Adoption(const Adoption&) = delete;
  Adoption& operator=(const Adoption&) = delete;
  ~Adoption();

  // Null for a tensor with no bytes, and for a frozen one of a subclass, whose bytes are in others.
  // The caller keeps the tensor until this object is gone.
  ManagedStorage* add(const at::Tensor& tensor, const std::string& name, bool shared,
                      Role role = Role::kParameter);
  // Reserves the disk for all that the engine knows of, then moves what can be moved. Returns the
  // storages that stay mirrored.
  std::vector<ManagedStorage*> commit();

 private:
  void compare_with_other_ranks() const;

  const std::shared_ptr<Runtime> runtime_;
  std::vector<ManagedStorage*> enrolled_;
  std::vector<at::Tensor> newly_shared_;
  std::vector<at::Tensor> with_late_masters_;
  std::vector<ManagedStorage*> mirrored_;
  absl::flat_hash_set<ManagedStorage*> seen_;
};

}  // namespace spillway::libtorch
