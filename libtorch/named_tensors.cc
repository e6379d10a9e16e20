#include "libtorch/named_tensors.h"

#include <map>
#include <tuple>

namespace spillway::libtorch {
namespace {

constexpr std::pair<const char*, c10::ScalarType> kSpellings[] = {
    {"F64", c10::kDouble},    {"F32", c10::kFloat},       {"F16", c10::kHalf},
    {"BF16", c10::kBFloat16}, {"I64", c10::kLong},        {"I32", c10::kInt},
    {"I16", c10::kShort},     {"I8", c10::kChar},         {"U8", c10::kByte},
    {"BOOL", c10::kBool},     {"C64", c10::kComplexFloat}};

}  // namespace

std::vector<NamedTensor> named_tensors(const torch::nn::Module& module) {
  std::vector<NamedTensor> found;
  std::map<std::tuple<const void*, int64_t, std::vector<int64_t>, std::vector<int64_t>>, size_t>
      seen;
  for (const bool parameters : {true, false}) {
    for (const auto& item : parameters ? module.named_parameters() : module.named_buffers()) {
      const at::Tensor& tensor = item.value();
      if (!tensor.defined()) continue;
      TORCH_CHECK(tensor.layout() == c10::kStrided, "spillway: ", item.key(),
                  " is sparse, and safetensors holds only dense tensors");
      const auto [at, is_new] =
          seen.try_emplace({tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(),
                            tensor.sizes().vec(), tensor.strides().vec()},
                           found.size());
      if (is_new) found.push_back({tensor, parameters});
      found[at->second].names.push_back(item.key());
    }
  }
  return found;
}

std::optional<c10::ScalarType> scalar_type_of(const std::string& spelling) {
  for (const auto& [name, type] : kSpellings) {
    if (name == spelling) return type;
  }
  return std::nullopt;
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
