#include "libtorch/files/saved_form.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorGeometry.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "libtorch/files/named_tensors.h"
#include "libtorch/storage/gradients.h"

namespace spillway::libtorch {
namespace {

// The outermost comes first.
std::vector<size_t> dimensions_in_memory(c10::IntArrayRef strides) {
  std::vector<size_t> dims(strides.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::stable_sort(dims, std::greater{}, [&](size_t dim) { return strides[dim]; });
  return dims;
}

std::vector<uint64_t> shape_in_memory(const Layout& layout, c10::ScalarType type) {
  if (at::geometry_is_contiguous(layout.sizes, layout.strides))
    return shape_in_file(layout.sizes, type);
  std::vector<int64_t> sizes;
  for (const size_t dim : dimensions_in_memory(layout.strides)) sizes.push_back(layout.sizes[dim]);
  return shape_in_file(sizes, type);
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

decltype(SavedTensor::copy) copier(const at::Tensor& tensor, const Layout& layout) {
  const bool plain = tensor.is_cpu() && same_layout(layout.sizes, layout.strides, tensor) &&
                     ManagedStorage::of(tensor) == nullptr && !tensor.is_conj() && !tensor.is_neg();
  return [tensor, layout, plain, whole = std::make_shared<at::Tensor>()](
             Access access, uint64_t offset_bytes, std::span<std::byte> bytes) {
    const bool reads = access == Access::kRead;
    if (offset_bytes == 0) {
      *whole = plain ? tensor
                     : at::Tensor(at::detail::empty_strided_cpu(layout.sizes, layout.strides,
                                                                tensor.scalar_type()));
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

SavedOrders::SavedOrders(const std::string& text) : text_(text) {
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<std::string> words = absl::StrSplit(line, absl::MaxSplits(' ', 2));
    if (words.size() != 3 || words[0] != "strides") continue;
    std::vector<int64_t>& strides = strides_[words[2]];
    for (const absl::string_view number : absl::StrSplit(words[1], ',')) {
      if (!absl::SimpleAtoi(number, &strides.emplace_back())) strides.back() = -1;
    }
  }
}

void SavedOrders::add(const std::string& name, const Layout& layout) {
  if (at::geometry_is_contiguous(layout.sizes, layout.strides)) return;
  strides_[name].assign(layout.strides.begin(), layout.strides.end());
  absl::StrAppend(&text_, "strides ", absl::StrJoin(layout.strides, ","), " ", name, "\n");
}

std::optional<Layout> SavedOrders::layout_of(const std::string& name,
                                             c10::IntArrayRef sizes) const {
  const auto found = strides_.find(name);
  if (found == strides_.end()) return Layout(sizes, c10::contiguous_strides(sizes));
  const std::vector<int64_t>& strides = found->second;
  if (strides.size() != sizes.size()) return std::nullopt;
  std::vector<size_t> dims = dimensions_in_memory(strides);
  std::ranges::reverse(dims);
  for (int64_t stride = 1; const size_t dim : dims) {
    if (strides[dim] < 0 || (sizes[dim] > 1 && strides[dim] != stride)) return std::nullopt;
    stride *= sizes[dim];
  }
  return Layout(sizes, strides);
}

std::optional<Layout> SavedOrders::layout_of(const StoredTensor& stored) const {
  const std::vector<int64_t> in_memory = sizes_of(stored);
  std::vector<int64_t> sizes = in_memory;
  const auto found = strides_.find(stored.name);
  if (found != strides_.end() && found->second.size() == sizes.size()) {
    const std::vector<size_t> dims = dimensions_in_memory(found->second);
    for (size_t i = 0; i < dims.size(); ++i) sizes[dims[i]] = in_memory[i];
  }
  return layout_of(stored.name, sizes);
}

ManagedStorage* saved_in_place(const at::Tensor& tensor) {
  ManagedStorage* const managed = ManagedStorage::of(tensor);
  const bool suits = managed != nullptr && managed->role() != Role::kGradient &&
                     managed->dtype() == dtype_of(tensor.scalar_type()) && tensor.numel() > 0 &&
                     !tensor.is_neg() && !tensor.is_conj() &&
                     tensor.is_non_overlapping_and_dense() &&
                     (!managed->shared() || covers_storage(tensor));
  return suits ? managed : nullptr;
}

SavedTensor form_in_place(const std::string& name, const at::Tensor& tensor, bool loading) {
  const ManagedStorage& managed = *ManagedStorage::of(tensor);
  return {
      .name = name,
      .tensor = loading && covers_storage(tensor) ? managed.id_without_values() : managed.id(),
      .shape = shape_in_memory(tensor, tensor.scalar_type()),
      .dtype = spelling_for(name, tensor, tensor.scalar_type()),
      .offset_elements = tensor.storage_offset() * tensor.itemsize() / size_of(managed.dtype())};
}

SavedTensor form_of_copy(const std::string& name, const at::Tensor& tensor, const Layout& layout) {
  return {.name = name,
          .shape = shape_in_memory(layout, tensor.scalar_type()),
          .dtype = spelling_for(name, tensor, tensor.scalar_type()),
          .copy = copier(tensor, layout)};
}

}  // namespace spillway::libtorch
