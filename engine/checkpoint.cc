// The functions of spillway/checkpoint.h.

#include "spillway/checkpoint.h"

#include <absl/strings/str_cat.h>

#include "checkpoint/durable.h"
#include "core/notice.h"
#include "core/paths.h"
#include "core/status.h"
#include "engine/checkpoint/load.h"
#include "engine/checkpoint/save.h"
#include "engine/checkpoint/saved_masters.h"
#include "engine/components.h"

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

absl::Status verify_at(const std::filesystem::path& path) {
  SPILLWAY_ASSIGN_OR_RETURN(const CheckpointReader reader, CheckpointReader::open(path));
  return reader.verify();
}

// The engines of some parts, with their turns taken.
class HeldEngines {
 public:
  using ComponentsOf = engine::Components* (*)(Engine&);

  absl::Status take(std::span<const CheckpointPart> parts, ComponentsOf components_of) {
    parts_ = parts;
    for (const CheckpointPart& part : parts) {
      engine::Components* const own =
          part.engine == nullptr ? nullptr : components_of(*part.engine);
      if (own == nullptr) {
        views_.emplace_back();
        continue;
      }
      views_.emplace_back(engine::PartEngine{*own->store, own->schedule, own->copies, own->masters,
                                             own->states, own->registry, own->health});
      engines_.insert(own);
      SPILLWAY_RETURN_IF_ERROR(join(*own->group));
    }
    for (engine::Components* each : engines_) {
      SPILLWAY_ASSIGN_OR_RETURN(turns_.emplace_back(), each->turns.take());
    }
    return absl::OkStatus();
  }

  // Waits for the updates and downloads in flight.
  absl::StatusOr<std::vector<engine::Part>> resolve() const {
    for (engine::Components* each : engines_) {
      SPILLWAY_RETURN_IF_ERROR(each->synchronize());
      if (each->turns.rehearsal() != nullptr)
        return absl::FailedPreconditionError(
            "a plan is being made; leave checkpoints out of its step");
    }
    return engine::resolve_parts(parts_, views_);
  }

  // A spill drive may take its last write before the save, or during it.
  absl::Status rescue_and_save(const std::filesystem::path& path) const {
    // One rank's failure has stopped the others for good.
    if (group.ranks > 1) return engine::save_parts(path, resolve(), group);
    SPILLWAY_ASSIGN_OR_RETURN(const std::filesystem::path target, checkpoint::resolve(path));
    for (int attempt = 1;; ++attempt) {
      for (engine::Components* each : engines_)
        SPILLWAY_RETURN_IF_ERROR(each->rescue(target.parent_path()));
      absl::Status status = engine::save_parts(path, resolve(), group);
      // A thread that trains soon comes to its step, and waits there.
      const bool again =
          absl::IsAborted(status)
              ? attempt < 3
              : attempt < 2 && std::ranges::any_of(engines_, &engine::Components::needs_rescue);
      if (status.ok() || !again) return status;
    }
  }

  checkpoint::RankGroup group;

 private:
  absl::Status join(engine::Group& own) {
    if (own.ranks() == 1 || (group.rank == own.rank() && group.ranks == own.ranks()))
      return absl::OkStatus();
    if (group.ranks > 1) {
      return absl::InvalidArgumentError(
          "its parts are shared by different groups of ranks; give each group a checkpoint");
    }
    group = {own.rank(), own.ranks(), std::bind_front(&engine::Group::all_gather, &own)};
    return absl::OkStatus();
  }

  std::span<const CheckpointPart> parts_;
  std::vector<std::optional<engine::PartEngine>> views_;
  std::set<engine::Components*> engines_;  // in one order for all threads
  std::vector<engine::Turns::Turn> turns_;
};

}  // namespace

absl::Status save_checkpoint(const std::filesystem::path& path,
                             std::span<const CheckpointPart> parts) {
  HeldEngines engines;
  absl::Status status = engines.take(parts, [](Engine& each) { return each.components_.get(); });
  if (status.ok()) status = engines.rescue_and_save(path);
  return annotate(status, "cannot save the checkpoint '" + path.string() + "'");
}

struct CheckpointReader::Impl {
  std::filesystem::path path;
  checkpoint::Folder folder;
  std::recursive_mutex reading;
};

absl::StatusOr<CheckpointReader> CheckpointReader::open(const std::filesystem::path& path) {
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
  return engine::saved_states(impl_->folder, part);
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
  const checkpoint::Folder& folder = impl_->folder;
  std::vector<std::string> names;
  if (const auto* const file =
          folder.find(folder.manifest.file_of(part + engine::kMastersFile, 0))) {
    for (const auto& [tensor, offset_bytes] : file->entries) names.push_back(tensor.name);
  }
  std::ranges::sort(names);
  return names;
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
  HeldEngines engines;
  SPILLWAY_RETURN_IF_ERROR(blame_checkpoint(
      impl_->path, engines.take(parts, [](Engine& each) { return each.components_.get(); })));
  const std::lock_guard reading(impl_->reading);
  return blame_checkpoint(impl_->path,
                          engine::load_parts(impl_->folder, engines.resolve(), engines.group));
}

absl::Status load_checkpoint(const std::filesystem::path& path,
                             std::span<const CheckpointPart> parts) {
  SPILLWAY_ASSIGN_OR_RETURN(const CheckpointReader reader, CheckpointReader::open(path));
  return reader.load(parts);
}

std::optional<std::filesystem::path> newest_checkpoint(const std::filesystem::path& folder) {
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
