// Managed tensors whose values are still those of the files that they were loaded from.
#pragma once

#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {

// Where a view's elements lie in files, in the order of its indices, if those would give the values
// of `view.to(type)`. Nothing if it or a file has been touched, or it takes many short runs.
std::optional<FileRanges> ranges_of(const at::Tensor& view, c10::ScalarType type);

// Appends that many elements of `ranges`, from that one on.
void append_part(FileRanges& to, const FileRanges& ranges, uint64_t first, uint64_t count);
// Whether runs of that many bytes are long enough to be read at a drive's rate.
bool is_long_run(uint64_t bytes);

// A contiguous managed tensor with those values.
at::Tensor tensor_in_place(const std::shared_ptr<Runtime>& runtime, c10::IntArrayRef sizes,
                           c10::ScalarType type, c10::Device device, const std::string& name,
                           FileRanges ranges);
// `target.copy_(source)` without moving a byte. False, and nothing changes, if that cannot be.
bool copy_in_place(const at::Tensor& target, const at::Tensor& source);

}  // namespace spillway::libtorch
