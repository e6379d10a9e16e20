// The functions of spillway/checkpoint.h that save.

#include "checkpoint/durable.h"
#include "checkpoint/file_agreement.h"
#include "core/notice.h"
#include "core/status.h"
#include "engine/checkpoint/save.h"
#include "engine/held_engines.h"

namespace spillway {
namespace {

using engine::Components, engine::HeldEngines, engine::Save;
using Scope = engine::Snapshot::Scope;

absl::Status blame_save(const std::filesystem::path& path, const absl::Status& status) {
  return annotate(status, "cannot save the checkpoint '" + path.string() + "'");
}

// The copies of a snapshot are gone, and most of the room for them was never used.
void trim_spill_space(const std::set<Components*>& engines) {
  for (Components* each : engines) each->store->trim_spill_space(/*thoroughly=*/false);
}

absl::Status save_once(const HeldEngines& engines, const std::filesystem::path& path, Scope scope) {
  const auto parts = engines.resolve(/*synchronizes=*/true);
  std::optional<Save> save(std::in_place, parts, scope);
  if (!save->reserve(engines.group.ranks)) save.emplace(parts, Scope::kNothing);
  absl::Status status = save->begin(path, engines.group);
  if (status.ok()) status = save->write(engines.group);
  const bool has_copied = save->has_copies();
  save.reset();
  if (has_copied) trim_spill_space(engines.all());
  return status;
}

// A spill drive may take its last write before the save or during it, and logs may have taken the
// room that the checkpoint needs.
absl::Status save_now(const HeldEngines& engines, const std::filesystem::path& path) {
  // One rank's failure has stopped the others for good.
  const bool alone = engines.group.ranks == 1;
  const absl::StatusOr<std::filesystem::path> target = checkpoint::resolve(path);
  Scope scope = Scope::kLogs;
  for (int attempt = 1;; ++attempt) {
    for (Components* each : engines.all()) {
      if (alone && target.ok()) SPILLWAY_RETURN_IF_ERROR(each->rescue(target->parent_path()));
    }
    absl::Status status = save_once(engines, path, scope);
    if (absl::IsResourceExhausted(status) && scope == Scope::kLogs &&
        !(alone && engines.need_rescue())) {
      scope = Scope::kNothing;
      bool freed = false;
      for (Components* each : engines.all()) freed |= each->give_back_spare_space();
      if (engines.on_any_rank("make room for a checkpoint", freed).value_or(false)) continue;
    }
    // A thread that trains soon comes to its step, and waits there.
    const bool again = absl::IsAborted(status) ? attempt < 3 : attempt < 2 && engines.need_rescue();
    if (status.ok() || !alone || !again) return status;
  }
}

// It gives null if the save has to block after all.
absl::StatusOr<std::shared_ptr<engine::BackgroundSave>> save_later(
    const HeldEngines& engines, const std::filesystem::path& path) {
  if (engines.all().empty() || (engines.group.ranks == 1 && engines.need_rescue())) return nullptr;
  auto save = std::make_unique<Save>(engines.resolve(/*synchronizes=*/false), Scope::kEverything);
  const std::string what = "save without waiting";
  SPILLWAY_ASSIGN_OR_RETURN(bool cramped,
                            engines.on_any_rank(what, !save->reserve(engines.group.ranks)));
  std::filesystem::path target;
  if (!cramped) {
    SPILLWAY_RETURN_IF_ERROR(save->begin(path, engines.group));
    SPILLWAY_ASSIGN_OR_RETURN(target, checkpoint::resolve(path));
    SPILLWAY_ASSIGN_OR_RETURN(cramped, engines.on_any_rank(what, !save->has_room_beside(target)));
  }
  if (cramped) {
    notice(
        "there is no room for a copy of what '" + path.string() +
        "' is to hold, so this save blocks. It needs as much spill space again, and the logs' too");
    return nullptr;
  }

  Components& first = **engines.all().begin();
  SPILLWAY_ASSIGN_OR_RETURN(
      checkpoint::RankGroup group,
      checkpoint::agree_through_files(target.parent_path(), engines.group,
                                      first.store->settings().config.io_timeout,
                                      [&first] { return first.health.status(); }));
  // The engines wait for it before they end.
  auto write = [own = std::make_shared<std::unique_ptr<Save>>(std::move(save)),
                group = std::move(group), path, all = engines.all()] {
    const absl::Status status = std::exchange(*own, nullptr)->write(group);
    trim_spill_space(all);
    const auto has_failed = [](const Components* each) { return !each->health.status().ok(); };
    return engine::BackgroundSave::Outcome{blame_save(path, status),
                                           std::ranges::any_of(all, has_failed)};
  };
  return engine::BackgroundSave::start(target, std::move(write));
}

// The error of an earlier save does not keep this one from being made.
absl::StatusOr<PendingSave> save(const std::filesystem::path& path,
                                 std::span<const CheckpointPart> parts, bool waits) {
  HeldEngines engines;
  SPILLWAY_RETURN_IF_ERROR(blame_save(path, engines.take(parts)));
  std::shared_ptr<engine::BackgroundSave> later;
  if (!waits) {
    auto started = save_later(engines, path);
    for (int attempt = 1; absl::IsAborted(started.status()) && attempt < 3; ++attempt)
      started = save_later(engines, path);
    SPILLWAY_RETURN_IF_ERROR(blame_save(path, started.status()));
    later = *std::move(started);
  }
  if (!later) SPILLWAY_RETURN_IF_ERROR(blame_save(path, save_now(engines, path)));
  absl::Status earlier;
  for (Components* each : engines.all()) {
    earlier.Update(each->latest_save.take_error());
    if (later) each->latest_save.set(later);
  }
  SPILLWAY_RETURN_IF_ERROR(
      annotate(earlier, "'" + path.string() + (later ? "' is being saved" : "' has been saved")));
  return PendingSave(later);
}

}  // namespace

absl::Status save_checkpoint(const std::filesystem::path& path,
                             std::span<const CheckpointPart> parts) {
  return save(path, parts, /*waits=*/true).status();
}

absl::StatusOr<PendingSave> save_checkpoint_async(const std::filesystem::path& path,
                                                  std::span<const CheckpointPart> parts) {
  return save(path, parts, /*waits=*/false);
}

bool PendingSave::done() const { return !save_ || save_->done(); }

absl::Status PendingSave::wait() const { return save_ ? save_->wait() : absl::OkStatus(); }

void PendingSave::finish() const {
  if (save_) save_->finish();
}

}  // namespace spillway
