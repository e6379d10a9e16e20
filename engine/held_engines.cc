#include "engine/held_engines.h"

#include "core/status.h"

namespace spillway::engine {

absl::Status HeldEngines::take(std::span<const CheckpointPart> parts) {
  parts_ = parts;
  for (const CheckpointPart& part : parts) {
    if (part.engine == nullptr) {
      views_.emplace_back();
      continue;
    }
    Components& own = *part.engine->components_;
    views_.emplace_back(PartEngine{*own.store, own.schedule, own.copies, own.masters, own.states,
                                   own.pipeline, own.registry, own.health});
    engines_.insert(&own);
    SPILLWAY_RETURN_IF_ERROR(join(*own.group));
  }
  for (Components* each : engines_) {
    SPILLWAY_ASSIGN_OR_RETURN(turns_.emplace_back(), each->turns.take());
    each->latest_save.finish();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Part>> HeldEngines::resolve(bool synchronizes) const {
  for (Components* each : engines_) {
    SPILLWAY_RETURN_IF_ERROR(synchronizes ? each->synchronize() : each->health.status());
    if (each->turns.rehearsal() != nullptr)
      return absl::FailedPreconditionError(
          "a plan is being made; leave checkpoints out of its step");
  }
  return resolve_parts(parts_, views_);
}

absl::StatusOr<bool> HeldEngines::on_any_rank(const std::string& what, bool own) const {
  SPILLWAY_ASSIGN_OR_RETURN(const auto notes, group.agree(what, std::string(own ? "yes" : "")));
  return !std::ranges::all_of(notes, &std::string::empty);
}

absl::Status HeldEngines::join(Group& own) {
  if (own.ranks() == 1 || (group.rank == own.rank() && group.ranks == own.ranks()))
    return absl::OkStatus();
  if (group.ranks > 1) {
    return absl::InvalidArgumentError(
        "its parts are shared by different groups of ranks; give each group a checkpoint");
  }
  group = {own.rank(), own.ranks(), std::bind_front(&Group::all_gather, &own)};
  return absl::OkStatus();
}

}  // namespace spillway::engine
