// What an operation needs of the managed tensors among its arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "libtorch/tiled_ops.h"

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
};

struct Rule {
  OpKind kind = OpKind::kLease;
  // Null if it has no way to use a tensor a tile at a time.
  Results (*in_tiles)(const Invocation&) = nullptr;
};

Rule rule_for(const c10::OperatorHandle& op);

// Whether it replaces every element of its first argument, and whether by random values.
bool is_fill(const c10::OperatorHandle& op);
bool is_random_fill(const c10::OperatorHandle& op);

// `arguments` are the operation's own, in order.
Access access_of(const c10::FunctionSchema& schema, size_t index,
                 c10::ArrayRef<c10::IValue> arguments);

}  // namespace spillway::libtorch
