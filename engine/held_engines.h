// The engines of a checkpoint's parts, with their turns taken and their earlier saves finished.
#pragma once

#include "engine/checkpoint/parts.h"
#include "engine/components.h"

namespace spillway::engine {

class HeldEngines {
 public:
  absl::Status take(std::span<const CheckpointPart> parts);
  // It may first wait for the updates and downloads in flight.
  absl::StatusOr<std::vector<Part>> resolve(bool synchronizes) const;

  // In one order for all threads.
  const std::set<Components*>& all() const { return engines_; }
  bool need_rescue() const { return std::ranges::any_of(engines_, &Components::needs_rescue); }
  // Ranks call it together. `what` follows "waits to".
  absl::StatusOr<bool> on_any_rank(const std::string& what, bool own) const;

  checkpoint::RankGroup group;

 private:
  absl::Status join(Group& own);

  std::span<const CheckpointPart> parts_;
  std::vector<std::optional<PartEngine>> views_;
  std::set<Components*> engines_;
  std::vector<Turns::Turn> turns_;
};

}  // namespace spillway::engine
