// Finds and opens the files of a model, and says what a file is when it is not what it should be.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>

#include "checkpoint/safetensors_header.h"
#include "io/unique_fd.h"

namespace spillway::checkpoint {

inline constexpr const char* kSingleFile = "model.safetensors";
inline constexpr const char* kIndex = "model.safetensors.index.json";

// The index or the single weights file in `folder`.
absl::StatusOr<std::filesystem::path> find_weights(const std::filesystem::path& folder);

// An open safetensors file, exactly as long as its header says.
struct Shard {
  std::filesystem::path path;
  io::UniqueFd fd;
  uint64_t data_start_bytes = 0;
  uint64_t data_bytes = 0;
  std::vector<HeaderEntry> entries;  // in the order of their data
};

// Their errors leave the file's name to the caller.
absl::StatusOr<Shard> load_shard(const std::filesystem::path& path);
absl::StatusOr<ShardIndex> load_index(const std::filesystem::path& path);

// A file of at most kMaxJsonBytes.
absl::StatusOr<std::string> read_json_text(const std::filesystem::path& path);

}  // namespace spillway::checkpoint
