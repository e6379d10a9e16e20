#include "libtorch/files/named_tensors.h"

#include <ATen/EmptyTensor.h>

#include <map>
#include <tuple>

#include "libtorch/storage/adoption.h"

namespace spillway::libtorch {
namespace {

constexpr std::pair<const char*, c10::ScalarType> kSpellings[] = {
    {"F64", c10::kDouble},
    {"F32", c10::kFloat},
    {"F16", c10::kHalf},
    {"BF16", c10::kBFloat16},
    {"I64", c10::kLong},
    {"I32", c10::kInt},
    {"I16", c10::kShort},
    {"I8", c10::kChar},
    {"U8", c10::kByte},
    {"BOOL", c10::kBool},
    {"C64", c10::kComplexFloat},
    {"U64", c10::kUInt64},
    {"U32", c10::kUInt32},
    {"U16", c10::kUInt16},
    {"F8_E4M3", c10::kFloat8_e4m3fn},
    {"F8_E5M2", c10::kFloat8_e5m2},
    {"F8_E4M3FNUZ", c10::kFloat8_e4m3fnuz},
    {"F8_E5M2FNUZ", c10::kFloat8_e5m2fnuz},
    {"F8_E8M0", c10::kFloat8_e8m0fnu},
    {"F4", c10::kFloat4_e2m1fn_x2}};

}  // namespace

std::vector<NamedTensor> named_tensors(const torch::nn::Module& module) {
  std::vector<NamedTensor> found;
  std::map<
      std::tuple<const void*, int64_t, std::vector<int64_t>, std::vector<int64_t>, c10::ScalarType>,
      size_t>
      seen;
  for (const bool parameters : {true, false}) {
    for (const auto& item : parameters ? module.named_parameters() : module.named_buffers()) {
      const at::Tensor& tensor = item.value();
      if (!tensor.defined()) continue;
      TORCH_CHECK(tensor.layout() == c10::kStrided, "spillway: ", item.key(),
                  " is sparse, and safetensors holds only dense tensors");
      TORCH_CHECK(is_dense(tensor), "spillway: ", item.key(),
                  " is nested, quantized or of a tensor ",
                  "subclass with operations of its own, and safetensors holds only plain tensors");
      TORCH_CHECK(!tensor.is_meta(), "spillway: ", item.key(), " is on the meta device, where a ",
                  "tensor has no values; make the module within offload.build instead");
      const auto [at, is_new] =
          seen.try_emplace({tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(),
                            tensor.sizes().vec(), tensor.strides().vec(), tensor.scalar_type()},
                           found.size());
      if (is_new) found.push_back({tensor, parameters});
      found[at->second].names.push_back(item.key());
    }
  }
  return found;
}

Turns turns_for(const std::vector<NamedTensor>& tensors) {
  std::set<std::shared_ptr<Runtime>> runtimes;
  for (const NamedTensor& each : tensors) {
    if (const ManagedStorage* const storage = ManagedStorage::of(each.tensor))
      runtimes.insert(storage->runtime());
  }
  return Turns(std::move(runtimes));
}

std::optional<c10::ScalarType> scalar_type_of(const std::string& spelling) {
  for (const auto& [name, type] : kSpellings) {
    if (name == spelling) return type;
  }
  return std::nullopt;
}

// An element of LibTorch's has two values of four bits, and a file counts each.
std::vector<uint64_t> shape_in_file(c10::IntArrayRef sizes, c10::ScalarType type) {
  std::vector<uint64_t> shape(sizes.begin(), sizes.end());
  if (type == c10::kFloat4_e2m1fn_x2 && !shape.empty()) shape.back() *= 2;
  return shape;
}

std::vector<int64_t> sizes_of(const StoredTensor& stored) {
  std::vector<int64_t> sizes(stored.shape.begin(), stored.shape.end());
  if (stored.dtype == "F4" && !sizes.empty()) sizes.back() /= 2;
  return sizes;
}

at::Tensor make_stand_in(const Layout& layout, c10::ScalarType type, const std::string& name,
                         const at::Tensor& like, bool replaces_it, Role role) {
  const ManagedStorage* const storage = stored(like);
  if (storage == nullptr || layout.numel() == 0)
    return at::detail::empty_strided_cpu(layout.sizes, layout.strides, type);
  return ManagedStorage::zeros(storage->runtime(), layout, type, c10::kCPU, name,
                               {role, replaces_it && storage->shared()});
}

std::string spelling_for(const std::string& name, const at::Tensor& tensor, c10::ScalarType type) {
  TORCH_CHECK(tensor.defined() && tensor.layout() == c10::kStrided, "spillway: ", name,
              " is undefined or sparse, and safetensors holds only dense tensors");
  for (const auto& [spelling, known] : kSpellings) {
    if (known == type) return spelling;
  }
  TORCH_CHECK(false, "spillway: ", name, " cannot be stored as ", type, "; convert it");
}

}  // namespace spillway::libtorch
