#include "libtorch/platform/internals.h"

namespace spillway::libtorch {
namespace {

// `set_data` can swap a key set too, but not that of a view or of a result of an operation.
struct TensorFields : c10::TensorImpl {
  static c10::DispatchKeySet& keys(c10::TensorImpl& impl) { return impl.*&TensorFields::key_set_; }
};

// Older versions can set this flag but not clear it, and newer ones allocate a message each time.
// An explicit instantiation is the one place where C++ lets a private member be named.
bool& throw_flag(c10::StorageImpl& storage);
template <bool c10::StorageImpl::* kFlag>
struct ThrowFlag {
  friend bool& throw_flag(c10::StorageImpl& storage) { return storage.*kFlag; }
};
template struct ThrowFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

void tag(const at::TensorBase& tensor) {
  c10::DispatchKeySet& keys = TensorFields::keys(*tensor.unsafeGetTensorImpl());
  if (!keys.has(kKey)) keys = keys.add(kKey);
}

void forbid_raw_access(c10::StorageImpl& storage, bool forbidden) {
  throw_flag(storage) = forbidden;
  // Setting the pointer makes the storage recompute what it derives from the flag.
  at::DataPtr same = std::move(storage._mutable_data_ptr_no_checks());
  storage.set_data_ptr_noswap(std::move(same));
}

int64_t Layout::span() const {
  int64_t last = 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  return numel() == 0 ? 0 : last + 1;
}

at::Tensor tensor_on(c10::Storage storage, c10::ScalarType type, const Layout& layout) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(type, c10::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides, layout.offset);
  return tensor;
}

at::Tensor view_of(const at::TensorBase& tensor, const Layout& layout) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(tensor.storage()),
                                                             tensor.key_set(), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides, layout.offset);
  return view;
}

}  // namespace spillway::libtorch
