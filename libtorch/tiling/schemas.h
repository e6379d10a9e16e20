// What an operation's name and schema say about its arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <string_view>

#include "spillway/types.h"

namespace spillway::libtorch {

inline constexpr std::string_view kAten = "aten::";
inline constexpr std::string_view kDistributed = "c10d::";

// Without its namespace. It is empty unless the operation is one of ATen's.
inline std::string_view name_of(const c10::FunctionSchema& schema) {
  const std::string_view name = schema.name();
  return name.starts_with(kAten) ? name.substr(kAten.size()) : "";
}
inline std::string_view name_of(const c10::OperatorHandle& op) { return name_of(op.schema()); }

inline bool among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

// Whether it replaces every element of its first argument, and whether by random values.
bool is_fill(const c10::OperatorHandle& op);
bool is_random_fill(const c10::OperatorHandle& op);

// Whether it is the kernel of one of PyTorch's optimizers with `fused=True`.
inline bool is_fused_update(std::string_view name) {
  return among(name, {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"});
}

// `arguments` are the operation's own, in order.
Access access_of(const c10::FunctionSchema& schema, size_t index,
                 c10::ArrayRef<c10::IValue> arguments);

}  // namespace spillway::libtorch
