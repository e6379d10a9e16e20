#include "libtorch/saved_form.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "libtorch/named_tensors.h"

namespace spillway::libtorch {
namespace {

std::vector<uint64_t> shape_in_memory(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return shape_of(tensor);
  std::vector<uint64_t> dims(tensor.dim());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::stable_sort(dims, std::greater{},
                           [&](uint64_t dim) { return tensor.strides()[dim]; });
  for (uint64_t& dim : dims) dim = tensor.sizes()[dim];
  return dims;
}

// An expanded tensor has each value once, and refuses to be written otherwise.
void copy_into(at::Tensor target, at::Tensor values) {
  for (int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.stride(dim) != 0) continue;
    target = target.narrow(dim, 0, 1);
    values = values.narrow(dim, 0, 1);
  }
  target.copy_(values);
}

decltype(SavedTensor::copy) copier(const at::Tensor& tensor) {
  const bool plain = tensor.is_cpu() && tensor.is_contiguous() && stored(tensor) == nullptr &&
                     !tensor.is_conj() && !tensor.is_neg();
  return [tensor, plain, whole = std::make_shared<at::Tensor>()](
             Access access, uint64_t offset_bytes, std::span<std::byte> bytes) {
    const bool reads = access == Access::kRead;
    if (offset_bytes == 0) {
      *whole = plain ? tensor : at::empty(tensor.sizes(), tensor.scalar_type());
      if (!plain && reads) whole->copy_(tensor);
    }
    std::byte* const own = static_cast<std::byte*>(whole->mutable_data_ptr()) + offset_bytes;
    std::memcpy(reads ? bytes.data() : own, reads ? own : bytes.data(), bytes.size());
    if (offset_bytes + bytes.size() == whole->nbytes()) {
      if (!plain && !reads) copy_into(tensor, *whole);
      whole->reset();
    }
    return absl::OkStatus();
  };
}

}  // namespace

ManagedStorage* saved_in_place(const at::Tensor& tensor) {
  ManagedStorage* const managed = ManagedStorage::of(tensor);
  const bool suits = managed != nullptr && managed->role() != Role::kGradient &&
                     managed->dtype() == dtype_of(tensor.scalar_type()) && tensor.numel() > 0 &&
                     tensor.is_non_overlapping_and_dense() &&
                     (!managed->shared() || covers_storage(tensor));
  return suits ? managed : nullptr;
}

SavedTensor saved_form(const std::string& name, const at::Tensor& tensor) {
  SavedTensor saved{.name = name, .dtype = spelling_for(name, tensor, tensor.scalar_type())};
  if (const ManagedStorage* const managed = saved_in_place(tensor)) {
    saved.tensor = managed->id();
    saved.shape = shape_in_memory(tensor);
    saved.offset_elements = tensor.storage_offset() * tensor.itemsize() / size_of(managed->dtype());
  } else {
    saved.shape = shape_of(tensor);
    saved.copy = copier(tensor);
  }
  return saved;
}

}  // namespace spillway::libtorch
