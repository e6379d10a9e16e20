// The functions of spillway/checkpoint.h that read, load and prune.

#include "spillway/checkpoint.h"

#include <absl/strings/str_cat.h>

#include "checkpoint/durable.h"
#include "core/notice.h"
#include "core/paths.h"
#include "core/status.h"
#include "engine/checkpoint/load.h"
#include "engine/checkpoint/saved_masters.h"
#include "engine/held_engines.h"

namespace spillway {
namespace {

absl::Status blame_checkpoint(const std::filesystem::path& path, const absl::Status& status) {
  absl::Status named = annotate(status, "cannot load the checkpoint '" + path.string() + "'");
  if (!absl::IsDataLoss(named)) return named;
  return absl::DataLossError(absl::StrCat(named.message(), "; use an earlier one, or a copy"));
}

absl::Status check_place(const checkpoint::Folder& folder, const std::string& part, int rank) {
  if (rank < 0) return absl::InvalidArgumentError(absl::StrCat("there is no rank ", rank));
  return engine::check_has_part(folder, part);
}

// The names in rank 0's file that end with the suffix, without it and sorted.
std::vector<std::string> names_in(const checkpoint::Folder& folder, const std::string& file,
                                  const std::string& suffix = "") {
  std::vector<std::string> names;
  if (const checkpoint::Shard* const found = folder.find(folder.manifest.file_of(file, 0))) {
    for (const auto& [tensor, offset_bytes] : found->entries) {
      if (!tensor.name.ends_with(suffix)) continue;
      names.push_back(tensor.name.substr(0, tensor.name.size() - suffix.size()));
    }
  }
  std::ranges::sort(names);
  return names;
}

absl::Status verify_at(const std::filesystem::path& path) {
  SPILLWAY_ASSIGN_OR_RETURN(const CheckpointReader reader, CheckpointReader::open(path));
  return reader.verify();
}

// Waits for the saves of this process to that path, or into that folder.
void finish_saves_at(const std::filesystem::path& path) {
  const std::filesystem::path place = checkpoint::resolve(path).value_or("");
  engine::BackgroundSave::finish_all([&](const std::filesystem::path& target) {
    return target == place || target.parent_path() == place;
  });
}

}  // namespace

struct CheckpointReader::Impl {
  std::filesystem::path path;
  checkpoint::Folder folder;
  std::recursive_mutex reading;
};

absl::StatusOr<CheckpointReader> CheckpointReader::open(const std::filesystem::path& path) {
  finish_saves_at(path);
  absl::StatusOr<checkpoint::Folder> folder = checkpoint::Folder::open(path);
  SPILLWAY_RETURN_IF_ERROR(blame_checkpoint(path, folder.status()));
  return CheckpointReader(std::unique_ptr<Impl>(new Impl{path, *std::move(folder)}));
}

CheckpointReader::CheckpointReader(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
CheckpointReader::CheckpointReader(CheckpointReader&&) noexcept = default;
CheckpointReader& CheckpointReader::operator=(CheckpointReader&&) noexcept = default;
CheckpointReader::~CheckpointReader() = default;

int CheckpointReader::ranks() const { return impl_->folder.manifest.ranks; }

std::vector<std::string> CheckpointReader::parts() const {
  const std::set<std::string>& names = impl_->folder.manifest.parts;
  return {names.begin(), names.end()};
}

std::vector<std::string> CheckpointReader::states(const std::string& part) const {
  return names_in(impl_->folder, part + engine::kStatesFile, engine::describe_counters("").name);
}

absl::StatusOr<std::vector<StoredTensor>> CheckpointReader::tensors(const std::string& part,
                                                                    int rank) const {
  SPILLWAY_RETURN_IF_ERROR(blame_checkpoint(impl_->path, check_place(impl_->folder, part, rank)));
  std::vector<StoredTensor> all;
  for (const char* kind : {engine::kTensorsFile, engine::kFrozenFile}) {
    const auto file = checkpoint::JoinedFile::open(impl_->folder, part + kind, rank, rank + 1);
    SPILLWAY_RETURN_IF_ERROR(blame_checkpoint(impl_->path, file.status()));
    all.insert(all.end(), file->tensors().begin(), file->tensors().end());
  }
  return all;
}

std::vector<std::string> CheckpointReader::tensors_with_masters(const std::string& part) const {
  return names_in(impl_->folder, part + engine::kMastersFile);
}

absl::StatusOr<std::string> CheckpointReader::bytes(const std::string& part, int rank) const {
  const std::lock_guard reading(impl_->reading);
  const checkpoint::Folder& folder = impl_->folder;
  std::string bytes;
  absl::Status status = check_place(folder, part, rank);
  const std::string file =
      folder.manifest.file_of(part + engine::kBytesFile, rank % folder.manifest.ranks);
  if (status.ok() && folder.find(file) != nullptr) {
    io::AlignedBuffer buffer(engine::kCopyBytes);
    status =
        folder.read(file, {buffer.bytes()}, [&](const StoredTensor& stored, checkpoint::Tap tap) {
          bytes.resize(stored.bytes);
          tap(std::as_writable_bytes(std::span(bytes)));
          return absl::OkStatus();
        });
  }
  SPILLWAY_RETURN_IF_ERROR(blame_checkpoint(impl_->path, status));
  return bytes;
}

absl::Status CheckpointReader::read_masters(const std::string& part,
                                            std::span<const std::string> names,
                                            const TakeMasters& take, int rank) const {
  const std::lock_guard reading(impl_->reading);
  SPILLWAY_RETURN_IF_ERROR(blame_checkpoint(impl_->path, check_place(impl_->folder, part, rank)));
  return blame_checkpoint(impl_->path,
                          engine::read_part_masters(impl_->folder, part, rank, names, take));
}

absl::Status CheckpointReader::verify() const {
  const std::lock_guard reading(impl_->reading);
  const engine::CheckpointBuffer buffer;
  return blame_checkpoint(impl_->path, impl_->folder.verify_all(buffer.workspace()));
}

absl::Status CheckpointReader::load(std::span<const CheckpointPart> parts) const {
  engine::HeldEngines engines;
  SPILLWAY_RETURN_IF_ERROR(blame_checkpoint(impl_->path, engines.take(parts)));
  const std::lock_guard reading(impl_->reading);
  return blame_checkpoint(
      impl_->path,
      engine::load_parts(impl_->folder, engines.resolve(/*synchronizes=*/true), engines.group));
}

absl::Status load_checkpoint(const std::filesystem::path& path,
                             std::span<const CheckpointPart> parts) {
  SPILLWAY_ASSIGN_OR_RETURN(const CheckpointReader reader, CheckpointReader::open(path));
  return reader.load(parts);
}

std::optional<std::filesystem::path> newest_checkpoint(const std::filesystem::path& folder) {
  finish_saves_at(folder);
  std::vector<absl::Status> unreadable;
  const auto listed = checkpoint::list_checkpoints(expand_home(folder), &unreadable);
  for (const absl::Status& status : unreadable)
    notice("passing over " + std::string(status.message()));
  for (const auto& [path, manifest] : listed) {
    const absl::Status status = verify_at(path);
    if (status.ok()) return path;
    notice(std::string(status.message()));
  }
  return std::nullopt;
}

absl::Status keep_last_checkpoints(const std::filesystem::path& folder, int count) {
  if (count < 1) {
    return absl::InvalidArgumentError(
        absl::StrCat("the number of checkpoints to keep is ", count, "; keep at least one"));
  }
  // A checkpoint that is about to be replaced must not be removed in its new form.
  const std::filesystem::path place = checkpoint::resolve(folder).value_or("");
  engine::BackgroundSave::finish_all([&](const std::filesystem::path& target) {
    std::error_code ignored;
    return target.parent_path() == place &&
           std::filesystem::exists(checkpoint::published_at(target), ignored);
  });
  const auto listed = checkpoint::list_checkpoints(expand_home(folder));
  if (std::ssize(listed) <= count) return absl::OkStatus();
  for (const auto& [path, manifest] : listed) {
    if (count == 0) {
      SPILLWAY_RETURN_IF_ERROR(checkpoint::remove_checkpoint(path, manifest));
    } else if (const absl::Status status = verify_at(path); status.ok()) {
      --count;
    } else {
      notice(std::string(status.message()));
    }
  }
  return absl::OkStatus();
}

}  // namespace spillway
