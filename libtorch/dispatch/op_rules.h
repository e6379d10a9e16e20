// What an operation needs of the managed tensors among its arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {

enum class OpKind {
  kLease,       // its kernel touches the bytes
  kShapeOnly,   // a view
  kFactory,     // it makes a tensor, and at most takes another as its pattern
  kComposite,   // it only calls other operations, which are intercepted in their turn
  kRecurrent,   // a composite that, on a GPU, compares its weights' addresses first
  kPerTensor,   // it does the same to each tensor of a list, so it can take them one at a time
  kGather,      // it copies a list of tensors into one
  kAccumulate,  // add_, which is how autograd sums gradients
  kZero,        // zero_, which is how zero_grad keeps them
  kConvert,     // _to_copy, which is how autocast casts
  kAssign,      // the question that `set_data` asks before it does its work
  kCollective,  // torch.distributed's, which goes on after it has returned
  kUseCudnn,    // the question that a module's `flatten_parameters` asks before it does
};

struct Rule {
  OpKind kind = OpKind::kLease;
  // Null if it has no way to use a tensor a tile at a time.
  Results (*in_tiles)(const Invocation&) = nullptr;
  // Null if it has no way to do without leases of gradients.
  Results (*on_gradients)(const Invocation&) = nullptr;
  // Null if it has no way to leave weights unread that it is given, whether they are tiled or not.
  Results (*on_weights)(const Invocation&) = nullptr;
  // For one that writes its result, the form that returns it, if that can go by tiles.
  std::optional<c10::OperatorHandle> functional;
  // Whether its kernel only calls other operations, which may need less at a time than it does.
  bool decomposes = false;
  // Whether what it writes does not depend on what was there.
  bool replaces = false;
  // Whether it works element by element, and gives the same one result whenever it is repeated.
  bool repeatable = false;
  // Whether it is arithmetic of that kind, in place or not, whose result has the dtype to which
  // floating-point operands are promoted.
  bool arithmetic = false;
};

const Rule& rule_for(const c10::OperatorHandle& op);

}  // namespace spillway::libtorch
