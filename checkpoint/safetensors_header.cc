#include "checkpoint/safetensors_header.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <filesystem>
#include <limits>
#include <optional>
#include <utility>

#include "checkpoint/json_walk.h"
#include "core/status.h"

namespace spillway::checkpoint {
namespace {

using Kind = JsonValue::Kind;

// Sizes become signed in LibTorch and in the system's calls.
constexpr uint64_t kMaxCount = std::numeric_limits<int64_t>::max();

// A tensor as the header declares it.
struct Declaration {
  std::string name;
  std::optional<std::string> dtype;
  std::optional<std::vector<uint64_t>> shape;
  std::vector<uint64_t> offsets;
};

absl::Status tensor_error(const std::string& name, const std::string& fault) {
  return absl::DataLossError("tensor " + quote(name) + " " + fault);
}

// Nothing if it is over kMaxCount.
std::optional<uint64_t> product(const std::vector<uint64_t>& factors) {
  if (std::ranges::count(factors, 0U) > 0) return 0;
  uint64_t result = 1;
  for (const uint64_t factor : factors) {
    if (result > kMaxCount / factor) return std::nullopt;
    result *= factor;
  }
  return result;
}

absl::Status visit_metadata(JsonPath path, const JsonValue& value) {
  const bool valid = path.size() == 1 ? value.kind == Kind::kObject || value.kind == Kind::kNull
                                      : value.kind == Kind::kString;
  if (valid) return absl::OkStatus();
  return absl::DataLossError("__metadata__ does not map strings to strings");
}

// `path` starts at the field. Unknown fields are ignored.
absl::Status visit_field(JsonPath path, const JsonValue& value, Declaration& tensor) {
  const std::string& field = path[0];
  if (field == "dtype") {
    if (value.kind != Kind::kString)
      return tensor_error(tensor.name, "has a dtype that is not text");
    tensor.dtype = value.text;
  } else if (field == "shape" || field == "data_offsets") {
    if (value.kind != (path.size() == 1 ? Kind::kArray : Kind::kCount) || value.count > kMaxCount) {
      return tensor_error(tensor.name,
                          "needs a list of whole numbers from 0 to 2^63 - 1 as its " + field);
    }
    if (field == "shape" && !tensor.shape) tensor.shape.emplace();
    if (path.size() > 1) (field == "shape" ? *tensor.shape : tensor.offsets).push_back(value.count);
  }
  return absl::OkStatus();
}

absl::StatusOr<HeaderEntry> check(Declaration declared) {
  const std::string& name = declared.name;
  if (!declared.dtype) return tensor_error(name, "has no dtype");
  if (!declared.shape) return tensor_error(name, "has no shape");
  if (declared.offsets.size() != 2) return tensor_error(name, "does not have two data_offsets");
  if (declared.offsets[1] < declared.offsets[0]) return tensor_error(name, "ends before it begins");
  const uint64_t bytes = declared.offsets[1] - declared.offsets[0];

  const std::optional<uint64_t> element_bits = bits_of(*declared.dtype);
  const std::optional<uint64_t> elements = product(*declared.shape);
  const auto bits = elements ? product({*elements, element_bits.value_or(1)}) : std::nullopt;
  if (!bits) return tensor_error(name, "has a shape whose size overflows");
  if (element_bits && (*bits % 8 != 0 || *bits / 8 != bytes)) {
    return tensor_error(
        name, absl::StrFormat("has %d elements of %s, which do not make its %d bytes", *elements,
                              *declared.dtype, bytes));
  }
  return HeaderEntry{{std::move(declared.name), *std::move(declared.dtype),
                      *std::move(declared.shape), *elements, bytes},
                     declared.offsets[0]};
}

absl::StatusOr<Header> lay_out(std::vector<HeaderEntry> entries) {
  // An empty tensor goes before the one that starts where it does.
  std::ranges::sort(entries, {}, [](const HeaderEntry& entry) {
    return std::pair(entry.offset_bytes, entry.tensor.bytes);
  });
  uint64_t end_bytes = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto& [tensor, offset_bytes] = entries[i];
    if (offset_bytes < end_bytes) {
      return tensor_error(tensor.name, "overlaps " + quote(entries[i - 1].tensor.name));
    }
    if (offset_bytes > end_bytes) {
      return tensor_error(tensor.name,
                          absl::StrFormat("follows a hole of %d bytes", offset_bytes - end_bytes));
    }
    end_bytes += tensor.bytes;
  }
  return Header{std::move(entries), end_bytes};
}

// By its text alone: in a Hugging Face cache, every shard is a link that leads out of the folder.
bool stays_in_folder(std::string_view shard) {
  const std::filesystem::path path(shard);
  return !shard.empty() && shard.find('\0') == std::string_view::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

std::optional<uint64_t> bits_of(std::string_view dtype) {
  static constexpr std::pair<std::string_view, uint64_t> kBits[] = {
      {"F4", 4},          {"F6_E2M3", 6},    {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
      {"I8", 8},          {"F8_E5M2", 8},    {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"I16", 16},
      {"U16", 16},        {"F16", 16},       {"BF16", 16},   {"I32", 32},    {"U32", 32},
      {"F32", 32},        {"I64", 64},       {"U64", 64},    {"F64", 64},    {"C64", 64},
      {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}};
  for (const auto& [name, bits] : kBits) {
    if (name == dtype) return bits;
  }
  return std::nullopt;
}

absl::StatusOr<StoredTensor> describe_tensor(std::string name, std::string dtype,
                                             std::vector<uint64_t> shape) {
  const std::optional<uint64_t> element_bits = bits_of(dtype);
  const std::optional<uint64_t> elements = product(shape);
  const auto bits = elements && element_bits ? product({*elements, *element_bits}) : std::nullopt;
  if (!bits || *bits % 8 != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("tensor %s cannot be stored: %s", quote(name),
                        element_bits ? "its shape gives no valid size"
                                     : "safetensors has no dtype " + quote(dtype)));
  }
  return StoredTensor{std::move(name), std::move(dtype), std::move(shape), *elements, *bits / 8};
}

absl::StatusOr<Header> parse_header(std::string_view json) {
  std::vector<Declaration> declarations;
  SPILLWAY_RETURN_IF_ERROR(walk_json(json, [&](JsonPath path, const JsonValue& value) {
    if (path.empty()) {
      return value.kind == Kind::kObject ? absl::OkStatus()
                                         : absl::DataLossError("its header is not a JSON object");
    }
    if (path[0] == "__metadata__") return visit_metadata(path, value);
    if (path.size() > 1) return visit_field(path.subspan(1), value, declarations.back());
    if (value.kind != Kind::kObject) return tensor_error(path[0], "is not a JSON object");
    declarations.push_back({.name = path[0]});
    return absl::OkStatus();
  }));

  std::vector<HeaderEntry> entries;
  for (Declaration& declared : declarations) {
    SPILLWAY_ASSIGN_OR_RETURN(HeaderEntry entry, check(std::move(declared)));
    entries.push_back(std::move(entry));
  }
  return lay_out(std::move(entries));
}

absl::StatusOr<ShardIndex> parse_index(std::string_view json) {
  ShardIndex index;
  bool has_map = false;
  SPILLWAY_RETURN_IF_ERROR(walk_json(json, [&](JsonPath path, const JsonValue& value) {
    if (path.empty() || path[0] != "weight_map") return absl::OkStatus();
    if (path.size() == 1) has_map = value.kind == Kind::kObject;
    if (path.size() == 1 || !has_map) return absl::OkStatus();
    if (value.kind != Kind::kString) return tensor_error(path[1], "is not mapped to a file name");
    if (!stays_in_folder(value.text)) {
      return tensor_error(path[1], "is mapped to " + quote(value.text) +
                                       ", which is not a file inside the index's folder");
    }
    index[std::filesystem::path(value.text).lexically_normal()].push_back(path[1]);
    return absl::OkStatus();
  }));
  if (!has_map) {
    return absl::InvalidArgumentError(
        "it has no weight_map, so it is not a safetensors index; pass the model's folder or its "
        ".safetensors file");
  }
  return index;
}

}  // namespace spillway::checkpoint
