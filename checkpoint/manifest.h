// The file that makes a folder a checkpoint. docs/checkpoints.md has the format.
#pragma once

#include <set>

#include "checkpoint/tensor_file.h"

namespace spillway::checkpoint {

inline constexpr const char* kManifestName = "manifest.json";
inline constexpr uint64_t kFormatVersion = 1;

// One of which each rank's file has a share.
struct SharedTensor {
  std::vector<uint64_t> shape;
  uint64_t block_bytes = 0;
  bool operator==(const SharedTensor&) const = default;
};

struct Manifest {
  // What that rank's file is called, where a single process's would have that name.
  std::string file_of(const std::string& name, int rank) const {
    return ranks == 1 ? name : "rank-" + std::to_string(rank) + "." + name;
  }

  uint64_t saved_at_ns = 0;
  std::set<std::string> parts;
  std::map<std::string, FileSums> files;
  int ranks = 1;
  // By that name of their file, and then by their own.
  std::map<std::string, std::map<std::string, SharedTensor>> shared;
};

std::string to_text(const Manifest& manifest);
// kUnimplemented for a newer version, and kDataLoss for any other fault.
absl::StatusOr<Manifest> parse_manifest(std::string_view text);

}  // namespace spillway::checkpoint
