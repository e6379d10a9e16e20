#include "libtorch/storage/ordinary.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/GradMode.h>

#include "libtorch/platform/cpu_allocator.h"
#include "libtorch/platform/internals.h"

namespace spillway::libtorch {

at::Tensor ordinary_copy(const at::Tensor& tensor) {
  const c10::NoGradGuard no_grad;
  const at::Tensor copy = at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type());
  return copy.copy_(tensor);
}

void page_out_if_borrowed(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !tensor.has_storage() || is_tagged(tensor) ||
      tensor.key_set().has(c10::DispatchKey::Python) || tensor.layout() != c10::kStrided ||
      tensor.is_nested() || tensor.storage().resizable()) {
    return;
  }
  page_out(tensor.const_data_ptr(), Layout(tensor).span() * tensor.itemsize());
}

}  // namespace spillway::libtorch
