// Writes weights for other programs: one safetensors file, or shards with an index.

#include <absl/strings/str_format.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "checkpoint/durable.h"
#include "checkpoint/folder.h"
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

struct ShardFile {
  std::string name;
  std::span<const Outgoing> tensors;
};

absl::Status publish_index(checkpoint::Staging& staging, std::span<const ShardFile> shards) {
  nlohmann::json index;
  uint64_t total_bytes = 0;
  for (const auto& [name, tensors] : shards) {
    for (const Outgoing& each : tensors) {
      index["weight_map"][each.tensor.name] = name;
      total_bytes += each.tensor.bytes;
    }
  }
  index["metadata"]["total_size"] = total_bytes;
  SPILLWAY_RETURN_IF_ERROR(checkpoint::write_text_file(staging.path() / kIndex, index.dump(1)));
  return staging.publish_files(staging.path().parent_path(), {kIndex});
}

absl::Status link_or_copy(const fs::path& from, const fs::path& to) {
  if (link(from.c_str(), to.c_str()) == 0) return absl::OkStatus();
  std::error_code error(errno, std::generic_category());
  if (errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS) fs::copy_file(from, to, error);
  if (!error) return checkpoint::sync(io::UniqueFd(open(to.c_str(), O_WRONLY | O_CLOEXEC)), to);
  return absl::ErrnoToStatus(error.value(), "cannot make " + to.filename().string());
}

// While new shards replace old ones of the same names, the old index would join the two. So an
// index for second names of the new ones comes first.
absl::Status retire_index(checkpoint::Staging& staging, std::vector<ShardFile> shards) {
  const fs::path folder = staging.path().parent_path();
  if (std::error_code ignored; !fs::exists(folder / kIndex, ignored)) return absl::OkStatus();
  const std::string unique = "-" + std::to_string(std::random_device()()) + ".safetensors";
  std::vector<fs::path> second_names;
  for (ShardFile& shard : shards) {
    const fs::path staged = staging.path() / shard.name;
    shard.name = staged.stem().string() + unique;
    const absl::Status made = link_or_copy(staged, second_names.emplace_back(folder / shard.name));
    if (made.ok()) continue;
    for (const fs::path& each : second_names) unlink(each.c_str());
    return made;
  }
  SPILLWAY_RETURN_IF_ERROR(checkpoint::sync_folder(folder));
  return publish_index(staging, shards);
}

absl::Status save(const fs::path& path, std::span<const ExportedTensor> tensors, Bytes shard_size) {
  const bool one_file = path.extension() == ".safetensors";
  // A file that is a link is replaced itself, since others may share what it leads to.
  SPILLWAY_ASSIGN_OR_RETURN(const fs::path folder,
                            checkpoint::resolve(one_file ? path.parent_path() / "." : path));
  const std::string single = one_file ? path.filename().string() : kSingleFile;
  SPILLWAY_RETURN_IF_ERROR(checkpoint::check_not_in_checkpoint(folder / single));
  std::vector<Outgoing> all;
  std::set<std::string> taken;
  for (const ExportedTensor& tensor : tensors) {
    if (!taken.insert(tensor.name).second) return checkpoint::name_is_taken(tensor.name);
    SPILLWAY_ASSIGN_OR_RETURN(all.emplace_back(), outgoing(tensor));
  }
  const auto parts = split(all, one_file ? UINT64_MAX : shard_size.count());

  SPILLWAY_ASSIGN_OR_RETURN(auto staging, checkpoint::Staging::create(folder));
  io::AlignedBuffer buffer(2 * kPieceBytes);
  std::vector<ShardFile> shards;
  std::vector<std::string> names;
  for (const std::span<const Outgoing> part : parts) {
    names.push_back(parts.size() == 1 ? single
                                      : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                                        names.size() + 1, parts.size()));
    shards.push_back({names.back(), part});
    SPILLWAY_RETURN_IF_ERROR(
        checkpoint::write_tensor_file(staging.path() / names.back(), part, {buffer.bytes()})
            .status());
  }
  if (shards.size() > 1) SPILLWAY_RETURN_IF_ERROR(retire_index(staging, shards));
  SPILLWAY_RETURN_IF_ERROR(staging.publish_files(staging.path().parent_path(), names));
  if (one_file) return absl::OkStatus();
  if (shards.size() > 1) {
    SPILLWAY_RETURN_IF_ERROR(publish_index(staging, shards));
    names.emplace_back(kIndex);
  }
  remove_older_weights(folder, names);
  return checkpoint::sync_folder(folder);
}

}  // namespace

absl::Status save_safetensors(const fs::path& path, std::span<const ExportedTensor> tensors,
                              Bytes shard_size) {
  return annotate(save(path, tensors, shard_size), "cannot save '" + path.string() + "'");
}

}  // namespace spillway
