#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include "libtorch/files/named_tensors.h"
#include "libtorch/storage/in_place.h"
#include "spillway/libtorch.h"
#include "spillway/safetensors.h"

namespace spillway {
namespace {

// Those that are still in their files as they are go past the store, where they would push out what
// the run needs.
bool read_past_store(const at::Tensor& view, std::span<std::byte> out) {
  const auto ranges = libtorch::ranges_of(view, view.scalar_type());
  const auto is_as_stored = [&](const FileRange& range) {
    return range.dtype == libtorch::dtype_of(view.scalar_type());
  };
  if (!ranges || !std::ranges::all_of(*ranges, is_as_stored)) return false;
  for (const auto& [file, offset_bytes, elements, dtype] : *ranges) {
    libtorch::check(file->read(offset_bytes, out.first(elements * size_of(dtype))));
    out = out.subspan(elements * size_of(dtype));
  }
  return true;
}

// That many elements of a dense tensor, in the order of its memory, on the CPU.
at::Tensor stretch_of(const at::Tensor& tensor, int64_t first, int64_t count, bool masters) {
  const auto offset = static_cast<uint64_t>(tensor.storage_offset() + first);
  auto* const managed = libtorch::ManagedStorage::of(tensor);
  const DType dtype = libtorch::dtype_of(tensor.scalar_type());
  if (managed == nullptr || managed->dtype() != dtype || tensor.is_neg() || tensor.is_conj())
    return tensor.as_strided({count}, {1}, offset).cpu();
  if (managed->mirrored() && first == 0) managed->copy_to_engine();
  masters &= dtype != DType::kByte;
  if (masters && first == 0) managed->settle_masters();
  Engine& engine = managed->engine();
  const uint64_t scale = tensor.itemsize() / size_of(dtype);
  const at::Tensor values =
      at::detail::empty_cpu({count}, masters ? c10::kFloat : tensor.scalar_type());
  void* const data = values.mutable_data_ptr();
  if (!masters &&
      read_past_store(libtorch::view_of(tensor, {count, 1, tensor.storage_offset() + first}),
                      {static_cast<std::byte*>(data), values.nbytes()})) {
    return values;
  }
  const auto ahead = static_cast<uint64_t>(std::min(4 * count, tensor.numel() - first));
  engine.prefetch({managed->id(), Access::kRead, offset * scale, ahead * scale});
  libtorch::check(
      masters
          ? engine.read_masters(managed->id(), {static_cast<float*>(data), size_t(count)}, offset)
          : engine.read(managed->id(), {static_cast<std::byte*>(data), values.nbytes()},
                        offset * scale));
  return values;
}

// One that is not contiguous is put in order whole, outside the budget.
ExportedTensor exported(const std::string& name, const at::Tensor& tensor, c10::ScalarType type) {
  const bool masters = tensor.is_floating_point() && c10::elementSize(type) > tensor.itemsize();
  const libtorch::ManagedStorage* const managed = libtorch::stored(tensor);
  if (managed != nullptr) std::ignore = managed->id();  // it has its values from now on
  auto read = [=, storage = tensor.storage(), writes = managed != nullptr ? managed->writes() : 0,
               ordered = at::Tensor()](uint64_t offset_bytes, std::span<std::byte> out) mutable {
    const auto first = static_cast<int64_t>(offset_bytes / c10::elementSize(type));
    const auto count = static_cast<int64_t>(out.size() / c10::elementSize(type));
    if (first == 0 && !tensor.is_contiguous()) {
      ordered = tensor.is_non_overlapping_and_dense()
                    ? stretch_of(tensor, 0, tensor.numel(), masters)
                          .as_strided(tensor.sizes(), tensor.strides())
                    : tensor.cpu();
      ordered = ordered.contiguous().view({-1});
    }
    at::from_blob(out.data(), {count}, type)
        .copy_(ordered.defined() ? ordered.narrow(0, first, count)
                                 : stretch_of(tensor, first, count, masters));
    if (first + count == tensor.numel()) ordered.reset();
    if (managed == nullptr || managed->writes() == writes) return absl::OkStatus();
    return absl::AbortedError("another thread has written " + name +
                              " meanwhile; save on the thread that trains");
  };
  return {name, libtorch::spelling_for(name, tensor, type),
          libtorch::shape_in_file(tensor.sizes(), type), read};
}

}  // namespace

void save_safetensors(const std::filesystem::path& path, const torch::nn::Module& module,
                      const SaveOptions& options) {
  TORCH_CHECK(c10::isFloatingType(options.dtype.value_or(c10::kFloat)), "spillway: the dtype ",
              *options.dtype, " would lose the weights; choose a floating-point one");
  const c10::NoGradGuard no_grad;
  std::vector<ExportedTensor> tensors;
  const std::vector<libtorch::NamedTensor> named = libtorch::named_tensors(module);
  const libtorch::Turns turns = libtorch::turns_for(named);
  for (const auto& [tensor, is_parameter, names] : named) {
    const bool converts = options.dtype && libtorch::is_convertible(tensor.scalar_type());
    tensors.push_back(exported(names[0], tensor, converts ? *options.dtype : tensor.scalar_type()));
  }
  libtorch::check(save_safetensors(path, tensors, options.shard_size));
}

}  // namespace spillway
