#include "checkpoint/folder.h"

#include <absl/strings/str_cat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>

#include "checkpoint/durable.h"
#include "checkpoint/json_walk.h"
#include "core/status.h"

namespace spillway::checkpoint {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<Manifest> read_manifest(const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(folder, ignored)) return absl::NotFoundError("it does not exist");
  if (!fs::exists(folder / kManifestName, ignored)) {
    return absl::NotFoundError("it is not a checkpoint, which is a folder with a manifest.json");
  }
  absl::StatusOr<std::string> text = read_json_text(folder / kManifestName);
  absl::StatusOr<Manifest> manifest = text.ok() ? parse_manifest(*text) : text.status();
  return manifest.ok() ? manifest : annotate(manifest.status(), kManifestName);
}

// Saving over a folder removes its files, so each has to be a checkpoint's.
absl::Status check_replaceable(const fs::path& folder) {
  std::error_code ignored;
  if (fs::exists(folder, ignored) && !fs::is_directory(folder, ignored)) {
    return absl::FailedPreconditionError("it is a file, and a checkpoint is a folder");
  }
  if (is_mount_point(folder)) {
    return absl::FailedPreconditionError(
        "it is a mount point, which cannot be replaced; save to a folder within it");
  }
  const absl::StatusOr<Manifest> manifest = read_manifest(folder);
  for (const std::string& name : names_in(folder)) {
    if (manifest.ok() && (name == kManifestName || manifest->files.contains(name))) continue;
    if (!manifest.ok() && !absl::IsNotFound(manifest.status())) {
      return absl::FailedPreconditionError("what is there cannot be read (" +
                                           std::string(manifest.status().message()) +
                                           "); remove it, or save under another name");
    }
    return absl::FailedPreconditionError(
        "it holds " + quote(name) +
        ", which is no part of a checkpoint; move that, or save under another name");
  }
  return absl::OkStatus();
}

// The link is checked, and not its source, which may have been replaced meanwhile.
absl::StatusOr<bool> try_to_share(const OutgoingFile& file, const fs::path& from,
                                  const FileSums& sums, const fs::path& to,
                                  const io::Workspace& workspace) {
  if (link(from.c_str(), to.c_str()) != 0) return false;
  absl::StatusOr<bool> same = would_give(file.tensors, sums);
  if (same.value_or(false)) {
    const absl::StatusOr<Shard> shared = open_tensor_file(to, sums);
    if (shared.ok() && verify_tensor_file(*shared, sums, workspace).ok()) return true;
    same = false;
  }
  unlink(to.c_str());
  return same;
}

// A share is stored flat, and the manifest has the shape of the whole.
absl::Status describe_shares(OutgoingFile& file, int rank, Manifest& manifest) {
  for (auto& [tensor, produce, block_bytes] : file.tensors) {
    if (block_bytes == 0) continue;
    manifest.shared[file.name][tensor.name] = {tensor.shape, block_bytes};
    const uint64_t bytes = BlockCyclic{tensor.bytes, block_bytes, manifest.ranks}.size_at(rank);
    SPILLWAY_ASSIGN_OR_RETURN(tensor,
                              describe_tensor(tensor.name, tensor.dtype,
                                              {bytes * 8 / bits_of(tensor.dtype).value_or(8)}));
  }
  return absl::OkStatus();
}

// Returns the manifest of these files alone.
absl::StatusOr<std::string> write_files(const fs::path& staging, std::span<OutgoingFile> files,
                                        int rank, const io::Workspace& workspace,
                                        Manifest& manifest) {
  if (std::error_code ignored; !fs::exists(staging, ignored)) {
    return absl::FailedPreconditionError(
        "this rank does not see the folder that rank 0 writes to; save to a file system that all "
        "ranks share, under the same path");
  }
  auto siblings = list_checkpoints(staging.parent_path());
  siblings.resize(1);
  const auto& [newest_path, newest] = siblings[0];
  // The clock may have been set back.
  const uint64_t now_ns =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
  manifest.saved_at_ns = std::max(now_ns, newest.saved_at_ns + 1);
  for (OutgoingFile& file : files) {
    SPILLWAY_RETURN_IF_ERROR(describe_shares(file, rank, manifest));
    const std::string name = manifest.file_of(file.name, rank);
    FileSums& sums = manifest.files[name];
    if (file.shareable && newest.files.contains(name)) {
      sums = newest.files.at(name);
      SPILLWAY_ASSIGN_OR_RETURN(
          const bool shared,
          try_to_share(file, published_at(newest_path) / name, sums, staging / name, workspace));
      if (shared) continue;
    }
    SPILLWAY_ASSIGN_OR_RETURN(sums, write_tensor_file(staging / name, file.tensors, workspace));
  }
  // Another machine's sync of the folder need not cover the names that this one has made.
  if (rank > 0) SPILLWAY_RETURN_IF_ERROR(sync_folder(staging));
  return rank == 0 ? std::string() : to_text(manifest);
}

// A caller that has not waited for the save may have put files of its own into `target` by now.
// Neither those nor the checkpoint may be lost.
absl::Status put_in_place(Staging& staging, const fs::path& target) {
  std::error_code ignored;
  if (!fs::exists(target / kManifestName, ignored)) {
    SPILLWAY_ASSIGN_OR_RETURN(const bool was_free, staging.publish_if_free(target));
    if (was_free) return absl::OkStatus();
    std::vector<std::string> own = names_in(staging.path());
    const auto is_taken = [&](const std::string& name) {
      return fs::exists(target / name, ignored);
    };
    if (std::ranges::none_of(own, is_taken)) {
      std::erase(own, kManifestName);
      SPILLWAY_RETURN_IF_ERROR(staging.publish_files(target, own));
      return staging.publish_files(target, {std::string(kManifestName)});
    }
  }
  const absl::Status refusal = check_replaceable(target);
  if (refusal.ok()) return staging.publish_as(target);
  for (int number = 1;; ++number) {
    const std::string other = absl::StrCat(target.string(), "-saved-", number);
    SPILLWAY_ASSIGN_OR_RETURN(const bool was_free, staging.publish_if_free(other));
    if (was_free) {
      return annotate(refusal, "it has been saved as '" + other +
                                   "' instead, since the folder has changed during the save");
    }
  }
}

absl::Status publish(Staging& staging, const fs::path& target, Manifest manifest,
                     std::span<const std::string> of_ranks) {
  for (size_t rank = 1; rank < of_ranks.size(); ++rank) {
    SPILLWAY_ASSIGN_OR_RETURN(Manifest other, parse_manifest(of_ranks[rank]));
    if (other.parts != manifest.parts || other.shared != manifest.shared) {
      return absl::InvalidArgumentError("ranks 0 and " + std::to_string(rank) +
                                        " differ in their parts or shared tensors");
    }
    manifest.files.merge(other.files);
  }
  const std::string text = to_text(manifest);
  if (text.size() > kMaxJsonBytes) {
    return absl::InvalidArgumentError("it has too many tensors for a manifest; split it up");
  }
  SPILLWAY_RETURN_IF_ERROR(write_text_file(staging.path() / kManifestName, text));
  return put_in_place(staging, target);
}

}  // namespace

absl::StatusOr<FolderWriter> FolderWriter::begin(const fs::path& path, const RankGroup& group) {
  FolderWriter made;
  const auto stage = [&]() -> absl::StatusOr<std::string> {
    SPILLWAY_ASSIGN_OR_RETURN(made.target_, resolve(path));
    if (group.rank > 0) return std::string();
    SPILLWAY_RETURN_IF_ERROR(finish_replacing(made.target_));
    SPILLWAY_RETURN_IF_ERROR(check_replaceable(made.target_));
    SPILLWAY_ASSIGN_OR_RETURN(Staging staging, Staging::create(made.target_.parent_path()));
    return made.staging_.emplace(std::move(staging)).path().filename().string();
  };
  made.what_ = "save the checkpoint '" + path.string() + "'";
  SPILLWAY_ASSIGN_OR_RETURN(const auto staged, group.agree(made.what_, stage()));
  made.hidden_ = made.target_.parent_path() / staged[0];
  return made;
}

absl::Status FolderWriter::finish(std::set<std::string> parts, std::vector<OutgoingFile> files,
                                  const io::Workspace& workspace, const RankGroup& group) {
  Manifest manifest{.parts = std::move(parts), .ranks = group.ranks};
  SPILLWAY_ASSIGN_OR_RETURN(
      const auto of_ranks,
      group.agree(what_, write_files(hidden_, files, group.rank, workspace, manifest)));
  const absl::Status published =
      staging_ ? publish(*staging_, target_, std::move(manifest), of_ranks) : absl::OkStatus();
  staging_.reset();
  return group.check(what_, published);
}

absl::StatusOr<Folder> Folder::open(const fs::path& path) {
  SPILLWAY_ASSIGN_OR_RETURN(const fs::path target, resolve(path));
  const fs::path place = published_at(target);
  Folder folder;
  SPILLWAY_ASSIGN_OR_RETURN(folder.manifest, read_manifest(place));
  for (const auto& [name, sums] : folder.manifest.files) {
    absl::StatusOr<Shard> file = open_tensor_file(place / name, sums);
    SPILLWAY_RETURN_IF_ERROR(annotate(file.status(), name));
    folder.files.emplace(name, *std::move(file));
  }
  return folder;
}

const Shard* Folder::find(const std::string& file) const {
  const auto found = files.find(file);
  return found == files.end() ? nullptr : &found->second;
}

absl::Status Folder::read(const std::string& file, const io::Workspace& workspace,
                          Consume consume) const {
  const Shard& shard = files.at(file);
  TensorFileReader reader(shard, manifest.files.at(file), workspace);
  for (size_t i = 0; i < shard.entries.size(); ++i) {
    uint64_t taken = 0;
    const auto tap = [&](std::span<std::byte> out) {
      reader.read(i, std::exchange(taken, taken + out.size()), out);
    };
    SPILLWAY_RETURN_IF_ERROR(annotate(consume(shard.entries[i].tensor, tap), file));
    SPILLWAY_RETURN_IF_ERROR(annotate(reader.finish(i + 1), file));
  }
  return absl::OkStatus();
}

absl::Status Folder::verify(const std::string& file, const io::Workspace& workspace) const {
  return annotate(verify_tensor_file(files.at(file), manifest.files.at(file), workspace), file);
}

absl::Status Folder::verify_all(const io::Workspace& workspace) const {
  for (const auto& [name, file] : files) SPILLWAY_RETURN_IF_ERROR(verify(name, workspace));
  return absl::OkStatus();
}

std::vector<std::pair<fs::path, Manifest>> list_checkpoints(const fs::path& parent,
                                                            std::vector<absl::Status>* unreadable) {
  std::vector<std::pair<fs::path, Manifest>> found;
  for (const std::string& name : names_in(parent)) {
    const fs::path target = target_of(parent / name);
    std::error_code ignored;
    // A link such as "latest" names one that is listed anyway, or that belongs elsewhere.
    if (is_staging(target) || published_at(target) != parent / name ||
        fs::is_symlink(target, ignored)) {
      continue;
    }
    if (auto manifest = read_manifest(parent / name); manifest.ok()) {
      found.emplace_back(target, *std::move(manifest));
    } else if (unreadable != nullptr && !absl::IsNotFound(manifest.status())) {
      unreadable->push_back(annotate(manifest.status(), "'" + target.string() + "'"));
    }
  }
  std::ranges::stable_sort(found, std::greater{},
                           [](const auto& each) { return each.second.saved_at_ns; });
  return found;
}

absl::Status check_not_in_checkpoint(const fs::path& file) {
  const absl::StatusOr<Manifest> manifest = read_manifest(file.parent_path());
  if (!manifest.ok() || !manifest->files.contains(file.filename())) return absl::OkStatus();
  return absl::FailedPreconditionError(quote(file.filename().string()) +
                                       " belongs to the checkpoint in that folder, which would no "
                                       "longer load; save to another folder");
}

absl::Status remove_checkpoint(const fs::path& folder, const Manifest& manifest) {
  SPILLWAY_RETURN_IF_ERROR(finish_replacing(folder));
  // The manifest goes last, so that the next call finds what a crash leaves.
  std::vector<std::string> names;
  names.reserve(manifest.files.size() + 1);
  for (const auto& [name, sums] : manifest.files) names.push_back(name);
  names.emplace_back(kManifestName);
  for (const std::string& name : names) {
    if (unlink((folder / name).c_str()) != 0 && errno != ENOENT) {
      const int error = errno;
      return absl::ErrnoToStatus(error, "cannot remove '" + (folder / name).string() + "'");
    }
  }
  rmdir(folder.c_str());
  return absl::OkStatus();
}

}  // namespace spillway::checkpoint
