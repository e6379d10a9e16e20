#include <ATen/ops/empty.h>
#include <absl/strings/str_join.h>

#include <map>
#include <tuple>

#include "libtorch/managed_storage.h"
#include "spillway/libtorch.h"
#include "spillway/safetensors.h"

namespace spillway {
namespace {

using libtorch::check;

// One tensor of the module. A tied one has several names.
struct Target {
  at::Tensor tensor;
  bool is_parameter = false;
  std::vector<std::string> names;
  const StoredTensor* stored = nullptr;
};

std::optional<c10::ScalarType> scalar_type_of(const StoredTensor& stored) {
  static const std::map<std::string, c10::ScalarType> types = {
      {"F64", c10::kDouble}, {"F32", c10::kFloat}, {"F16", c10::kHalf},  {"BF16", c10::kBFloat16},
      {"I64", c10::kLong},   {"I32", c10::kInt},   {"I16", c10::kShort}, {"I8", c10::kChar},
      {"U8", c10::kByte},    {"BOOL", c10::kBool}};
  const auto found = types.find(stored.dtype);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

std::vector<Target> targets_of(const torch::nn::Module& module, const SafetensorsReader& reader) {
  std::vector<Target> targets;
  std::map<std::tuple<const void*, int64_t, std::vector<int64_t>, std::vector<int64_t>>, size_t>
      seen;
  for (const bool parameters : {true, false}) {
    for (const auto& item : parameters ? module.named_parameters() : module.named_buffers()) {
      const at::Tensor& tensor = item.value();
      if (!tensor.defined()) continue;
      const auto [at, is_new] =
          seen.try_emplace({tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(),
                            tensor.sizes().vec(), tensor.strides().vec()},
                           targets.size());
      if (is_new) targets.push_back({tensor, parameters});
      Target& target = targets[at->second];
      target.names.push_back(item.key());
      if (target.stored == nullptr) target.stored = reader.find(item.key());
    }
  }
  return targets;
}

// Why the target cannot be loaded, or nothing.
std::optional<std::string> fault_of(const Target& target) {
  if (target.stored == nullptr) {
    return target.is_parameter ? std::optional(target.names[0] + " is missing") : std::nullopt;
  }
  const StoredTensor& stored = *target.stored;
  const std::vector<int64_t> shape(stored.shape.begin(), stored.shape.end());
  if (target.tensor.sizes() != c10::IntArrayRef(shape)) {
    return c10::str(stored.name, " has the shape ", c10::IntArrayRef(shape), " in the file and ",
                    target.tensor.sizes(), " in the module");
  }
  // Integers in the place of floating-point weights are quantized, and mean nothing unscaled.
  const auto type = scalar_type_of(stored);
  if (!type ||
      (target.is_parameter && c10::isFloatingType(*type) != target.tensor.is_floating_point())) {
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

void load(const SafetensorsReader& reader, const StoredTensor& stored, const at::Tensor& tensor) {
  const c10::ScalarType stored_type = *scalar_type_of(stored);
  const DType dtype = libtorch::dtype_of(tensor.scalar_type());
  const bool converts = dtype != DType::kByte && c10::isFloatingType(stored_type);
  const auto* managed = libtorch::ManagedStorage::of(tensor);
  const bool fills_storage = managed != nullptr && !managed->mirrored() &&
                             managed->dtype() == dtype && libtorch::covers_storage(tensor);
  if ((tensor.is_cpu() || fills_storage) && tensor.is_contiguous() && converts) {
    if (fills_storage) {
      managed->each_chunk(Access::kOverwrite,
                          [&](uint64_t offset_bytes, std::span<std::byte> chunk) {
                            check(reader.read(stored, dtype, offset_bytes / size_of(dtype), chunk));
                          });
    } else {
      read_into(reader, stored, dtype, tensor);
    }
    tensor.unsafeGetTensorImpl()->bump_version();
  } else {
    const at::Tensor as_stored = at::empty(tensor.sizes(), stored_type);
    read_into(reader, stored, DType::kByte, as_stored);
    tensor.copy_(as_stored);
  }
}

}  // namespace

void load_safetensors(const std::filesystem::path& path, torch::nn::Module& module) {
  const SafetensorsReader reader = check(SafetensorsReader::open(path));
  const std::vector<Target> targets = targets_of(module, reader);

  std::vector<std::string> faults;
  std::vector<std::string> absent_buffers;
  for (const Target& target : targets) {
    if (auto fault = fault_of(target)) {
      faults.push_back(*std::move(fault));
    } else if (target.stored == nullptr) {
      absent_buffers.push_back(target.names[0]);
    }
  }
  TORCH_CHECK(faults.empty(), "spillway: ", path.string(),
              " does not fit the module: ", list_some(faults),
              ". Nothing was loaded; give the module the file's names and shapes",
              reader.tensors().empty() ? "" : ", such as " + reader.tensors().front().name);
  if (!absent_buffers.empty()) {
    TORCH_WARN("spillway: these buffers are not in ", path.string(),
               " and keep their values: ", list_some(absent_buffers));
  }

  const c10::NoGradGuard no_grad;
  for (const Target& target : targets) {
    if (target.stored != nullptr && target.tensor.numel() > 0) {
      load(reader, *target.stored, target.tensor);
    }
  }
}

}  // namespace spillway
