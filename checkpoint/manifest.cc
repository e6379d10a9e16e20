#include "checkpoint/manifest.h"

#include <absl/strings/str_format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "checkpoint/json_walk.h"
#include "core/checksum.h"
#include "core/status.h"

namespace spillway::checkpoint {
namespace {

using Kind = JsonValue::Kind;

constexpr const char* kFormat = "spillway-checkpoint";
constexpr uint64_t kMaxRanks = 1 << 20;
constexpr std::string_view kLastKey = "\"checksum\"";

std::string hex(uint64_t sum) { return absl::StrFormat("%016x", sum); }

// What ends a manifest that begins with `start`.
std::string ending_of(std::string_view start) {
  return std::string(kLastKey) + ": \"" + hex(checksum(std::as_bytes(std::span(start)))) +
         "\"\n}\n";
}

absl::Status read_sum(const JsonValue& value, uint64_t& sum) {
  const char* const begin = std::to_address(value.text.begin());
  const char* const end = std::to_address(value.text.end());
  if (value.text.size() == 16 && std::from_chars(begin, end, sum, 16).ptr == end) {
    return absl::OkStatus();
  }
  return absl::DataLossError("it has a checksum that is not 16 hexadecimal digits");
}

absl::Status visit_file(Manifest& manifest, JsonPath path, const JsonValue& value) {
  const std::string& name = path[1];
  if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos ||
      !name.ends_with(".safetensors")) {
    return absl::DataLossError("it lists " + quote(name) + ", which is no file of a checkpoint");
  }
  FileSums& sums = manifest.files[name];
  if (path.size() == 3 && path[2] == "header") return read_sum(value, sums.header);
  if (path.size() == 4 && path[2] == "tensors") return read_sum(value, sums.tensors[path[3]]);
  return absl::OkStatus();
}

void visit_shared(Manifest& manifest, JsonPath path, const JsonValue& value) {
  SharedTensor& shared = manifest.shared[path[1]][path[2]];
  if (path.size() == 4 && path[3] == "block_bytes") shared.block_bytes = value.count;
  if (path.size() == 5 && path[3] == "shape") shared.shape.push_back(value.count);
}

// A newer version may mean anything else by the other keys, so this is read first.
absl::Status check_version(std::string_view text) {
  bool known = false;
  uint64_t version = 0;
  SPILLWAY_RETURN_IF_ERROR(walk_json(text, [&](JsonPath path, const JsonValue& value) {
    if (path.size() == 1 && path[0] == "format") known = value.text == kFormat;
    if (path.size() == 1 && path[0] == "version") version = value.count;
    return absl::OkStatus();
  }));
  if (!known || version == 0) return absl::DataLossError("it is not Spillway's");
  if (version <= kFormatVersion) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrFormat(
      "it has format version %d, and this Spillway reads up to %d; upgrade Spillway", version,
      kFormatVersion));
}

}  // namespace

std::string to_text(const Manifest& manifest) {
  nlohmann::json json = {{"format", kFormat},
                         {"version", kFormatVersion},
                         {"saved_at_ns", manifest.saved_at_ns},
                         {"parts", manifest.parts},
                         {"files", nlohmann::json::object()}};
  for (const auto& [name, sums] : manifest.files) {
    nlohmann::json& file = json["files"][name];
    file = {{"header", hex(sums.header)}, {"tensors", nlohmann::json::object()}};
    for (const auto& [tensor, sum] : sums.tensors) file["tensors"][tensor] = hex(sum);
  }
  if (manifest.ranks > 1) json["ranks"] = manifest.ranks;
  for (const auto& [name, tensors] : manifest.shared) {
    for (const auto& [tensor, shared] : tensors)
      json["shared"][name][tensor] = {{"shape", shared.shape}, {"block_bytes", shared.block_bytes}};
  }
  std::string text = json.dump(1);
  text.replace(text.size() - 2, 2, ",\n ");
  return text + ending_of(text);
}

absl::StatusOr<Manifest> parse_manifest(std::string_view text) {
  SPILLWAY_RETURN_IF_ERROR(check_version(text));
  const size_t last = text.rfind(kLastKey);
  if (last == std::string_view::npos || text.substr(last) != ending_of(text.substr(0, last))) {
    return absl::DataLossError("it fails its checksum");
  }
  Manifest manifest;
  SPILLWAY_RETURN_IF_ERROR(walk_json(text, [&](JsonPath path, const JsonValue& value) {
    if (path.size() == 1 && path[0] == "saved_at_ns") manifest.saved_at_ns = value.count;
    if (path.size() == 2 && path[0] == "parts" && value.kind == Kind::kString) {
      manifest.parts.emplace(value.text);
    }
    if (path.size() == 1 && path[0] == "ranks") {
      if (value.count == 0 || value.count > kMaxRanks)
        return absl::DataLossError("its number of ranks makes no sense");
      manifest.ranks = static_cast<int>(value.count);
    }
    if (path.size() >= 3 && path[0] == "shared") visit_shared(manifest, path, value);
    return path.size() >= 2 && path[0] == "files" ? visit_file(manifest, path, value)
                                                  : absl::OkStatus();
  }));
  return manifest;
}

}  // namespace spillway::checkpoint
