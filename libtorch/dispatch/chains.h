// Puts off the element-wise arithmetic of an optimizer's step, and runs it a parameter at a time.
//
// A `foreach` optimizer takes each operation through all its parameters, and any optimizer takes
// each through all of a matrix. Run as written, that would fetch the state once for each operation.
// So operations that share tensors are collected into a chain. A chain runs under one lease, or a
// tile at a time if it is too large for that, once something else needs one of its tensors.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <list>

#include "libtorch/storage/managed_storage.h"
#include "libtorch/tiling/pattern.h"

namespace spillway::libtorch {

class Chains {
 public:
  // It is told of each result that has got ordinary memory.
  explicit Chains(std::function<void(const at::Tensor&)> note_made)
      : note_made_(std::move(note_made)) {}

  // For arithmetic that autograd does not record. A result has no memory until its chain runs.
  // Nothing unless each operand is a number, or a whole tensor that is in the store or is such a
  // result, and those are laid out alike.
  Results put_off(const Invocation& call);
  // Runs the chains that have one of the tensors.
  void run_before(at::TensorList tensors);
  // If one fails, the others still run.
  void run_all(absl::FunctionRef<void()> after_each);

 private:
  struct Link {
    Pattern pattern;
    // These are aliases, so a storage has other users exactly if the optimizer still has it.
    std::vector<at::Tensor> operands;
    at::Tensor result;  // undefined if it works in place
  };
  // How a chain uses one storage.
  struct Member {
    at::Tensor alias;
    bool is_written = false;
    size_t aliases = 1;
  };
  struct Chain {
    c10::Stream stream;
    bool has_lists = false;
    std::list<Link> links;
    std::vector<Member> members;
  };
  using Place = std::list<Chain>::iterator;

  bool can_join(const at::Tensor& tensor, const at::Tensor& lead) const;
  // Makes one chain of those that have these tensors, and of the tensors that none has yet.
  Place join(std::span<const at::Tensor> tensors);
  at::Tensor alias_in(Place chain, const at::Tensor& tensor, bool is_written);
  void run_stale();
  void run(Place place);
  void prefetch_next() const;
  bool try_whole(Chain& chain);
  static void run_in_tiles(Chain& chain);

  const std::function<void(const at::Tensor&)> note_made_;
  std::list<Chain> chains_;  // the oldest first
  absl::flat_hash_map<const c10::StorageImpl*, Place> by_storage_;
  size_t without_lists_ = 0;
};

}  // namespace spillway::libtorch
