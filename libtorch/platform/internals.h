// All that Spillway needs of LibTorch beyond its public functions: one dispatch key, two fields,
// and tensors that are made by hand.
#pragma once

#include <ATen/core/Tensor.h>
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

// Where a tensor's elements are in its storage.
struct Layout {
  Layout(const at::TensorBase& tensor)
      : Layout(tensor.sizes(), tensor.strides(), tensor.storage_offset()) {}
  Layout(c10::IntArrayRef its_sizes, c10::IntArrayRef its_strides, int64_t its_offset = 0)
      : sizes(its_sizes), strides(its_strides), offset(its_offset) {}

  int64_t numel() const { return c10::multiply_integers(sizes); }
  // The number of elements from the first to the last, gaps included.
  int64_t span() const;

  c10::DimVector sizes;
  c10::DimVector strides;
  int64_t offset;
};

// A tensor that is made without the dispatcher, so autograd and version counters know nothing of
// it.
at::Tensor tensor_on(c10::Storage storage, c10::ScalarType type, const Layout& layout);
// The same, with the keys of `tensor`: its tag, and its lazy negation or conjugation.
at::Tensor view_of(const at::TensorBase& tensor, const Layout& layout);

}  // namespace spillway::libtorch
