// Keeps `p.grad()` a real tensor whose bytes are a gradient of the engine.
#pragma once

#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {

// The engine's gradient that `gradient` shows, if it is one and is laid out like `parameter`.
TensorId gradient_id(const at::Tensor& gradient, const at::Tensor& parameter,
                     const ManagedStorage& weights);

// The storage, if the tensor is a whole gradient that the engine may change without a lease.
ManagedStorage* whole_gradient(const at::Tensor& tensor);

// A managed gradient with the given values, laid out like `parameter`. It has that one's dtype, or
// fp32 if the values have a wider one. With `lends`, nobody will change them, so on a GPU they go
// down from where they are.
at::Tensor managed_gradient(const at::Tensor& values, const at::Tensor& parameter,
                            const ManagedStorage& weights, bool lends = false);
// `part.add_(values)` for a view of a managed gradient that is no larger than a tile or a lease.
void add_to_gradient(const at::Tensor& part, const at::Tensor& values, bool lends = false);

// `gradient.add_(addend)` and `gradient.zero_()` without a lease: the first sums the squares on the
// way, and the second does not wait for the update. False if the tensors do not allow that.
bool try_accumulate(const at::Tensor& gradient, const at::Tensor& addend, bool lends);
bool try_zero(const at::Tensor& gradient);

// Whether the two have their elements in the same order in memory.
bool same_layout(c10::IntArrayRef sizes, c10::IntArrayRef strides, const at::Tensor& other);

}  // namespace spillway::libtorch
