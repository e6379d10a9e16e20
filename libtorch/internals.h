// All that Spillway needs of LibTorch beyond its public functions: one dispatch key and two fields.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/StorageImpl.h>

namespace spillway::libtorch {

// Operations on a tensor with this key come to Spillway first. It ranks above autograd and
// autocast, and PyTorch itself does not use it.
inline constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

inline bool is_tagged(const at::TensorBase& tensor) { return tensor.key_set().has(kKey); }

// Views, `detach()` and tensors saved for backward inherit the tag. Results do not.
void tag(const at::TensorBase& tensor);

// While set, every way to the storage's data pointer throws the storage's own message.
void forbid_raw_access(c10::StorageImpl& storage, bool forbidden);

}  // namespace spillway::libtorch
