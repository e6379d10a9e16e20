#include "libtorch/storage/in_place.h"

#include <c10/util/strides.h>

#include <algorithm>

#include "libtorch/storage/gradients.h"

namespace spillway::libtorch {
namespace {

constexpr uint64_t kShortestRunBytes = Bytes::kib(4).count();

// A value that was rounded on its way into the tensor must not skip that rounding.
bool converts_once(const FileRanges& ranges, c10::ScalarType from, c10::ScalarType to) {
  return from == to || (dtype_of(from) != DType::kByte && dtype_of(to) != DType::kByte &&
                        std::ranges::all_of(ranges, [&](const FileRange& range) {
                          return range.dtype != DType::kByte &&
                                 (from == c10::kFloat || range.dtype == dtype_of(from));
                        }));
}

bool are_untouched(const FileRanges& ranges) {
  const SourceFile* checked = nullptr;
  return std::ranges::all_of(ranges, [&](const FileRange& range) {
    return std::exchange(checked, range.file.get()) == range.file.get() || checked->is_untouched();
  });
}

}  // namespace

bool ManagedStorage::back_with(FileRanges ranges) {
  if (mirrored_ || is_cast_ || role() != Role::kParameter || shared()) return false;
  before_write();
  if (!check(engine().back_with_files(id_, ranges))) return false;
  take_fill();
  const UnwindableLock lock(mutex_);
  origin_ = std::make_shared<const FileRanges>(std::move(ranges));
  return true;
}

std::shared_ptr<const FileRanges> ManagedStorage::origin() const {
  const UnwindableLock lock(mutex_);
  return shared() ? nullptr : origin_;
}

bool is_long_run(uint64_t bytes) { return bytes >= kShortestRunBytes; }

void append_part(FileRanges& to, const FileRanges& ranges, uint64_t first, uint64_t count) {
  for (const FileRange& range : ranges) {
    if (count == 0) return;
    const uint64_t skipped = std::min(first, range.elements);
    const uint64_t taken = std::min(count, range.elements - skipped);
    if (taken > 0) {
      to.push_back(
          {range.file, range.offset_bytes + skipped * size_of(range.dtype), taken, range.dtype});
    }
    first -= skipped;
    count -= taken;
  }
}

std::optional<FileRanges> ranges_of(const at::Tensor& view, c10::ScalarType type) {
  const ManagedStorage* const storage = stored(view);
  const auto origin = storage != nullptr ? storage->origin() : nullptr;
  if (!origin || view.numel() == 0 || view.is_neg() || view.is_conj() ||
      storage->dtype() != dtype_of(view.scalar_type()) ||
      !converts_once(*origin, view.scalar_type(), type)) {
    return std::nullopt;
  }
  int64_t run = 1;
  int64_t outer = view.dim();
  for (; outer > 0 && (view.size(outer - 1) == 1 || view.stride(outer - 1) == run); --outer)
    run *= view.size(outer - 1);
  if (outer > 0 && !is_long_run(run * view.itemsize())) return std::nullopt;

  const uint64_t scale = view.itemsize() / size_of(storage->dtype());
  FileRanges ranges;
  for (int64_t index = 0; index < view.numel() / run; ++index) {
    int64_t offset = view.storage_offset();
    for (int64_t dim = outer - 1, rest = index; dim >= 0; rest /= view.size(dim--))
      offset += rest % view.size(dim) * view.stride(dim);
    append_part(ranges, *origin, offset * scale, run * scale);
  }
  return are_untouched(ranges) ? std::optional(std::move(ranges)) : std::nullopt;
}

at::Tensor tensor_in_place(const std::shared_ptr<Runtime>& runtime, c10::IntArrayRef sizes,
                           c10::ScalarType type, c10::Device device, const std::string& name,
                           FileRanges ranges) {
  at::Tensor tensor = ManagedStorage::zeros(runtime, {sizes, c10::contiguous_strides(sizes)}, type,
                                            device, name, {});
  TORCH_INTERNAL_ASSERT(stored(tensor)->back_with(std::move(ranges)));
  return tensor;
}

bool copy_in_place(const at::Tensor& target, const at::Tensor& source) {
  ManagedStorage* const storage = stored(target);
  if (storage == nullptr || !covers_storage(target) || target.sizes() != source.sizes() ||
      target.is_neg() || target.is_conj() || storage->dtype() != dtype_of(target.scalar_type())) {
    return false;
  }
  const bool in_order = same_layout(target.sizes(), target.strides(), source);
  if (!in_order && !target.is_contiguous()) return false;
  std::optional<FileRanges> ranges =
      ranges_of(in_order ? view_of(source, {source.numel(), 1, source.storage_offset()}) : source,
                target.scalar_type());
  return ranges && storage->back_with(*std::move(ranges));
}

}  // namespace spillway::libtorch
