// Writes the parts of a checkpoint, from the store or from a snapshot.
#pragma once

#include "engine/checkpoint/snapshot.h"

namespace spillway::engine {

// Make it, `begin` it and `write` it. Ranks do each of the last two together.
class Save {
 public:
  // An error in place of the parts is kept for `begin`, which shares it with the other ranks.
  Save(const absl::StatusOr<std::vector<Part>>& parts, Snapshot::Scope scope);

  // Whether the tiers have room for the snapshot, and leave their drives room for a rank's part of
  // the checkpoint. It is true after an error.
  bool reserve(int ranks) const { return !status_.ok() || snapshot_.reserve(bytes_ / ranks); }
  bool has_copies() const { return snapshot_.has_copies(); }
  // Takes the snapshot and makes the hidden folder. With Scope::kEverything, the parts are not
  // needed afterwards. kAborted means that another thread is writing one of the tensors.
  absl::Status begin(const std::filesystem::path& path, const checkpoint::RankGroup& group);
  // Whether the checkpoint's drive has room for all of it.
  bool has_room_beside(const std::filesystem::path& target) const;
  absl::Status write(const checkpoint::RankGroup& group);

 private:
  absl::Status add_files(std::span<const Part> parts);
  absl::Status add_tensors(const Part& part, bool frozen, const PartEngine* any_engine);
  void add_states(const Part& part);
  absl::Status add_masters(const Part& part);

  Snapshot snapshot_;
  std::set<std::string> names_;
  std::vector<checkpoint::OutgoingFile> files_;
  uint64_t bytes_ = 0;
  std::optional<CheckpointBuffer> buffer_;
  std::optional<checkpoint::FolderWriter> folder_;
  absl::Status status_;
};

}  // namespace spillway::engine
