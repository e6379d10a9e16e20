// Checkpoints as folders of files: saving one beside the others, opening one, and retiring them.
#pragma once

#include "checkpoint/durable.h"
#include "checkpoint/manifest.h"
#include "core/block_cyclic.h"
#include "core/status.h"

namespace spillway::checkpoint {

struct OutgoingFile {
  std::string name;
  std::vector<Outgoing> tensors;
  // It becomes a hard link to the newest sibling's file, if that is the same and intact.
  bool shareable = false;
};

// The processes that save or load together.
struct RankGroup {
  // Each rank's result, or the first error among them. `what` follows "waits to".
  using Agree = std::function<absl::StatusOr<std::vector<std::string>>(
      const std::string& what, const absl::StatusOr<std::string>& own)>;

  absl::Status check(const std::string& what, const absl::Status& own) const {
    return agree(what, empty_note(own)).status();
  }

  int rank = 0;
  int ranks = 1;
  Agree agree = [](const std::string& /*what*/, const absl::StatusOr<std::string>& own) {
    using All = absl::StatusOr<std::vector<std::string>>;
    return own.ok() ? All(std::vector{*own}) : own.status();
  };
};

// Each rank writes its own files into a hidden folder, and the first publishes them together.
class FolderWriter {
 public:
  // Refuses a path that cannot take a checkpoint.
  static absl::StatusOr<FolderWriter> begin(const std::filesystem::path& path,
                                            const RankGroup& group);
  // Call it once. The group has the same ranks, and may agree by other means.
  absl::Status finish(std::set<std::string> parts, std::vector<OutgoingFile> files,
                      const io::Workspace& workspace, const RankGroup& group);

 private:
  std::string what_;
  std::filesystem::path target_;
  std::filesystem::path hidden_;
  std::optional<Staging> staging_;  // on the first rank
};

// `consume` takes all of a tensor's bytes or none. They are checked when it has returned.
using Consume = absl::FunctionRef<absl::Status(const StoredTensor&, Tap)>;

// Its files stay open, so it is unaffected when the checkpoint is replaced or removed.
struct Folder {
  // Checks the manifest, and the size and header of each file.
  static absl::StatusOr<Folder> open(const std::filesystem::path& path);

  // Null if there is none.
  const Shard* find(const std::string& file) const;
  absl::Status read(const std::string& file, const io::Workspace& workspace, Consume consume) const;
  absl::Status verify(const std::string& file, const io::Workspace& workspace) const;
  absl::Status verify_all(const io::Workspace& workspace) const;

  Manifest manifest;
  std::map<std::string, Shard> files;
};

// The checkpoints in `parent` that have a readable manifest, the newest first. `unreadable` gets
// an error for each other manifest.
std::vector<std::pair<std::filesystem::path, Manifest>> list_checkpoints(
    const std::filesystem::path& parent, std::vector<absl::Status>* unreadable = nullptr);
// For whoever is about to replace or remove that file.
absl::Status check_not_in_checkpoint(const std::filesystem::path& file);
// Leaves alone what the manifest does not list.
absl::Status remove_checkpoint(const std::filesystem::path& folder, const Manifest& manifest);

}  // namespace spillway::checkpoint
