// Writes weights for other programs: one safetensors file, or shards with an index.

#include <absl/strings/str_format.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/durable.h"
#include "checkpoint/tensor_file.h"
#include "core/status.h"
#include "spillway/safetensors.h"

namespace spillway {
namespace {

namespace fs = std::filesystem;
using checkpoint::kIndex;
using checkpoint::kSingleFile;
using checkpoint::Outgoing;

constexpr uint64_t kPieceBytes = Bytes::mib(4).count();

absl::StatusOr<Outgoing> outgoing(const ExportedTensor& exported) {
  SPILLWAY_ASSIGN_OR_RETURN(
      StoredTensor tensor,
      checkpoint::describe_tensor(exported.name, exported.dtype, exported.shape));
  if (!exported.read) return absl::InvalidArgumentError(exported.name + " has no `read`");
  return checkpoint::copied_out(std::move(tensor), kPieceBytes, exported.read);
}

std::vector<std::span<const Outgoing>> split(std::span<const Outgoing> rest, uint64_t shard_bytes) {
  std::vector<std::span<const Outgoing>> shards;
  do {
    size_t count = 0;
    for (uint64_t bytes = 0; count < rest.size(); ++count) {
      bytes += rest[count].tensor.bytes;
      if (count > 0 && bytes > shard_bytes) break;
    }
    shards.push_back(rest.first(count));
    rest = rest.subspan(count);
  } while (!rest.empty());
  return shards;
}

// Loaders would prefer them to the new weights, or take them for a part of those.
void remove_older_weights(const fs::path& folder, const std::vector<std::string>& kept) {
  for (const std::string& name : checkpoint::names_in(folder)) {
    const bool is_shard = fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name.c_str(), 0) == 0;
    if ((is_shard || name == kSingleFile || name == kIndex) && std::ranges::count(kept, name) == 0)
      unlink((folder / name).c_str());
  }
}

absl::Status save(const fs::path& path, std::span<const ExportedTensor> tensors, Bytes shard_size) {
  SPILLWAY_ASSIGN_OR_RETURN(const fs::path target, checkpoint::resolve(path));
  const bool one_file = path.extension() == ".safetensors";
  std::vector<Outgoing> all;
  std::set<std::string> taken;
  for (const ExportedTensor& tensor : tensors) {
    if (!taken.insert(tensor.name).second) return checkpoint::name_is_taken(tensor.name);
    SPILLWAY_ASSIGN_OR_RETURN(all.emplace_back(), outgoing(tensor));
  }
  const auto shards = split(all, one_file ? UINT64_MAX : shard_size.count());

  SPILLWAY_ASSIGN_OR_RETURN(auto staging,
                            checkpoint::Staging::create(one_file ? target.parent_path() : target));
  io::AlignedBuffer buffer(2 * kPieceBytes);
  std::vector<std::string> names;
  nlohmann::json index;
  uint64_t total_bytes = 0;
  for (const std::span<const Outgoing> shard : shards) {
    std::string name = one_file ? target.filename().string() : kSingleFile;
    if (shards.size() > 1) {
      name = absl::StrFormat("model-%05d-of-%05d.safetensors", names.size() + 1, shards.size());
    }
    SPILLWAY_RETURN_IF_ERROR(
        checkpoint::write_tensor_file(staging.path() / name, shard, {buffer.bytes()}).status());
    for (const Outgoing& each : shard) {
      index["weight_map"][each.tensor.name] = name;
      total_bytes += each.tensor.bytes;
    }
    names.push_back(std::move(name));
  }
  if (shards.size() > 1) {
    index["metadata"]["total_size"] = total_bytes;
    SPILLWAY_RETURN_IF_ERROR(checkpoint::write_text_file(staging.path() / kIndex, index.dump(1)));
    names.emplace_back(kIndex);
    // After a crash among the renames, an old index would join old shards to new ones.
    unlink((target / kIndex).c_str());
    SPILLWAY_RETURN_IF_ERROR(checkpoint::sync_folder(target));
  }
  SPILLWAY_RETURN_IF_ERROR(staging.publish_files(names));
  if (one_file) return absl::OkStatus();
  remove_older_weights(target, names);
  return checkpoint::sync_folder(target);
}

}  // namespace

absl::Status save_safetensors(const fs::path& path, std::span<const ExportedTensor> tensors,
                              Bytes shard_size) {
  return annotate(save(path, tensors, shard_size), "cannot save '" + path.string() + "'");
}

}  // namespace spillway
