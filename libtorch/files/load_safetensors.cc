#include <ATen/EmptyTensor.h>
#include <absl/strings/str_join.h>

#include <ranges>
#include <set>

#include "core/progress.h"
#include "libtorch/autograd/journal.h"
#include "libtorch/files/named_tensors.h"
#include "spillway/libtorch.h"
#include "spillway/safetensors.h"

namespace spillway {
namespace {

using libtorch::check;

struct Target : libtorch::NamedTensor {
  const StoredTensor* stored = nullptr;
};

// Why the target cannot be loaded, or nothing.
std::optional<std::string> fault_of(const Target& target) {
  const StoredTensor& stored = *target.stored;
  const std::vector<int64_t> shape = libtorch::sizes_of(stored);
  if (target.tensor.sizes() != c10::IntArrayRef(shape)) {
    return c10::str(stored.name, " has the shape ", c10::IntArrayRef(shape), " in the file and ",
                    target.tensor.sizes(), " in the module");
  }
  // Integers or bytes in the place of floating-point weights are quantized, and mean nothing
  // unscaled.
  const auto type = libtorch::scalar_type_of(stored.dtype);
  const c10::ScalarType own = target.tensor.scalar_type();
  const bool packed = type == c10::kFloat4_e2m1fn_x2 || own == c10::kFloat4_e2m1fn_x2;
  if (!type || (packed && type != own) ||
      (target.is_parameter && libtorch::is_convertible(*type) != libtorch::is_convertible(own))) {
    return c10::str(stored.name, " is stored as ", stored.dtype, ", which cannot be converted to ",
                    target.tensor.scalar_type());
  }
  return std::nullopt;
}

std::string list_some(const std::vector<std::string>& items) {
  const size_t shown = std::min<size_t>(items.size(), 10);
  return absl::StrJoin(items.begin(), items.begin() + static_cast<ptrdiff_t>(shown), "; ") +
         (shown < items.size() ? c10::str("; and ", items.size() - shown, " more") : "");
}

void read_into(const SafetensorsReader& reader, const StoredTensor& stored, DType dtype,
               const at::Tensor& tensor) {
  libtorch::StorageLease lease;
  lease.want(tensor, Access::kOverwrite);
  lease.acquire();
  check(reader.read(stored, dtype, 0,
                    {static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes()}));
}

void stream_into(const SafetensorsReader& reader, const StoredTensor& stored,
                 libtorch::ManagedStorage& storage) {
  // What is stored as fp64 has no dtype of the engine's to be converted from.
  if (FileRange range = check(reader.locate(stored));
      (range.dtype == DType::kByte) == (storage.dtype() == DType::kByte) &&
      storage.back_with({std::move(range)})) {
    return;
  }
  const auto fill = storage.take_fill();
  try {
    storage.before_write();
    storage.each_chunk(Access::kOverwrite, [&](uint64_t offset_bytes, std::span<std::byte> chunk) {
      check(reader.read(stored, storage.dtype(), offset_bytes / size_of(storage.dtype()), chunk));
    });
  } catch (...) {
    storage.defer(fill);
    throw;
  }
}

void load(const SafetensorsReader& reader, const StoredTensor& stored, const at::Tensor& tensor) {
  const c10::ScalarType stored_type = *libtorch::scalar_type_of(stored.dtype);
  const DType dtype = libtorch::dtype_of(tensor.scalar_type());
  const bool is_direct = tensor.is_contiguous() && !tensor.is_neg() && !tensor.is_conj() &&
                         (dtype == DType::kByte ? stored_type == tensor.scalar_type()
                                                : libtorch::is_convertible(stored_type));
  libtorch::ManagedStorage* const managed = libtorch::stored(tensor);
  const bool fills_storage =
      managed != nullptr && managed->dtype() == dtype && libtorch::covers_storage(tensor);
  if (is_direct && (fills_storage || (tensor.is_cpu() && libtorch::tiled(tensor) == nullptr))) {
    if (libtorch::Journal* const journal = libtorch::Journal::current())
      journal->before_write(tensor);
    fills_storage ? stream_into(reader, stored, *managed)
                  : read_into(reader, stored, dtype, tensor);
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  } else {
    const at::Tensor as_stored = at::detail::empty_cpu(tensor.sizes(), stored_type);
    read_into(reader, stored, DType::kByte, as_stored);
    tensor.copy_(as_stored);
  }
}

bool have_same_bytes(const SafetensorsReader& reader, const StoredTensor& a,
                     const StoredTensor& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  std::vector<std::byte> first, second;
  for (uint64_t at = 0; at < a.bytes && first == second; at += first.size()) {
    first.resize(std::min(Bytes::mib(1).count(), a.bytes - at));
    second.resize(first.size());
    check(reader.read(a, DType::kByte, at, first));
    check(reader.read(b, DType::kByte, at, second));
  }
  return first == second;
}

}  // namespace

LoadReport load_safetensors(const std::filesystem::path& path, torch::nn::Module& module,
                            const LoadOptions& options) {
  const SafetensorsReader reader = check(SafetensorsReader::open(path));
  std::vector<Target> targets;
  std::set<const StoredTensor*> used;
  std::vector<std::string> faults;
  LoadReport report;
  std::vector<libtorch::NamedTensor> tensors = libtorch::named_tensors(module);
  const libtorch::Turns turns = libtorch::turns_for(tensors);
  for (libtorch::NamedTensor& named : tensors) {
    Target& target = targets.emplace_back(Target{std::move(named)});
    // As in PyTorch, the last name of a tied weight counts. Others are used if they say the same.
    for (const std::string& name : target.names | std::views::reverse) {
      const auto* stored = reader.find(options.file_name_of ? options.file_name_of(name) : name);
      if (stored == nullptr) continue;
      if (target.stored == nullptr) target.stored = stored;
      if (stored == target.stored || have_same_bytes(reader, *stored, *target.stored))
        used.insert(stored);
    }
    if (target.stored != nullptr) {
      if (auto fault = fault_of(target)) faults.push_back(*std::move(fault));
    } else if (target.is_parameter && !options.allow_missing) {
      faults.push_back(target.names[0] + " is missing");
    } else {
      report.missing.push_back(target.names[0]);
    }
  }
  for (const StoredTensor& stored : reader.tensors()) {
    if (!used.contains(&stored)) report.unused.push_back(stored.name);
  }
  TORCH_CHECK(faults.empty(), "spillway: ", path.string(),
              " does not fit the module: ", list_some(faults),
              report.unused.empty() ? "" : ". The file also has " + list_some(report.unused),
              ". Nothing was loaded; give the module the file's names and shapes, or set "
              "file_name_of or allow_missing in the options");
  if (!report.missing.empty() && !options.allow_missing) {
    TORCH_WARN("spillway: these buffers are not in ", path.string(),
               " and keep their values: ", list_some(report.missing));
  }

  const c10::NoGradGuard no_grad;
  std::erase_if(targets,
                [](const Target& each) { return !each.stored || each.tensor.numel() == 0; });
  uint64_t total_bytes = 0;
  for (const Target& target : targets) total_bytes += target.stored->bytes;
  Progress progress("reading " + path.string(), total_bytes);
  for (const Target& target : targets) {
    load(reader, *target.stored, target.tensor);
    progress.advance(target.stored->bytes);
  }
  return report;
}

}  // namespace spillway
