// The file that makes a folder a checkpoint. docs/checkpoints.md has the format.
#pragma once

#include <set>

#include "checkpoint/tensor_file.h"

namespace spillway::checkpoint {

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr uint64_t kFormatVersion = 1;

struct Manifest {
  uint64_t saved_at_ns = 0;
  std::set<std::string> parts;
  std::map<std::string, FileSums> files;
};

std::string to_text(const Manifest& manifest);
// kUnimplemented for a newer version, and kDataLoss for any other fault.
absl::StatusOr<Manifest> parse_manifest(std::string_view text);

}  // namespace spillway::checkpoint
