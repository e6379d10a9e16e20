// The two JSON documents of the safetensors format, parsed and checked. No file is touched.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "spillway/safetensors.h"

namespace spillway::checkpoint {

// The format's limit on a header. An index is held to it too.
inline constexpr uint64_t kMaxJsonBytes = 100'000'000;

struct HeaderEntry {
  StoredTensor tensor;
  uint64_t offset_bytes = 0;  // from the end of the header
};

struct Header {
  // They cover the data with no hole and no overlap.
  std::vector<HeaderEntry> entries;
  uint64_t data_bytes = 0;
};

// Nothing for a dtype newer than Spillway. Its bytes can still be located and copied.
std::optional<uint64_t> bits_of(std::string_view dtype);
// Works out its elements and bytes.
absl::StatusOr<StoredTensor> describe_tensor(std::string name, std::string dtype,
                                             std::vector<uint64_t> shape);

absl::StatusOr<Header> parse_header(std::string_view json);

// Tensor names by shard. A shard's path is relative and does not leave the index's folder.
using ShardIndex = std::map<std::string, std::vector<std::string>>;

absl::StatusOr<ShardIndex> parse_index(std::string_view json);

}  // namespace spillway::checkpoint
