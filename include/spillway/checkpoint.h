// Checkpoints for trainers without LibTorch, and the care of a folder of checkpoints.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "spillway/engine.h"
#include "spillway/safetensors.h"

namespace spillway {
namespace engine {
class BackgroundSave;
}

// Elements of a tensor in the engine, with their master weights, or bytes that are elsewhere.
struct SavedTensor {
  std::string name;
  TensorId tensor = TensorId::kNone;
  // Default: flat, to the tensor's end.
  std::optional<std::vector<uint64_t>> shape;
  // As safetensors spells it. Default: that of the tensor, or "U8".
  std::string dtype;
  uint64_t offset_elements = 0;
  // Says that it is likely the same as in the last checkpoint, which may then share its file.
  bool frozen = false;
  // In place of `tensor`, with a shape. With kRead it fills `bytes` from that offset on, and with
  // kOverwrite it takes them. The calls go from start to end, and may do so more than once.
  std::function<absl::Status(Access, uint64_t offset_bytes, std::span<std::byte> bytes)> copy;
};

struct SavedState {
  std::string name;
  StateId state = StateId::kNone;
};

// A model, an optimizer, a place in the data: whatever is loaded as a whole or not at all.
struct CheckpointPart {
  std::string name;          // of letters, digits, '_' and '-'
  Engine* engine = nullptr;  // of its ids; not owned
  std::vector<SavedTensor> tensors;
  std::vector<SavedState> states;
  std::string bytes;  // anything else. CheckpointReader::bytes gives them back
};

// Waits for the updates in flight, and streams the parts into the folder `path`, within the budget.
// Once it returns, the checkpoint survives a crash. Until then one that was at `path` stays whole.
// A folder that holds anything else is refused. Steps of other threads wait for it. If another
// thread writes one of the tensors meanwhile, it starts again, and the third time it gives
// kAborted.
//
// Ranks save together, to one path that all of them see, and each writes its share. Any number of
// them can load that, together.
//
// It rescues an engine of one rank whose spill drive takes no more writes. That engine spills
// beside `path` from then on, and finishes the update that was under way.
absl::Status save_checkpoint(const std::filesystem::path& path,
                             std::span<const CheckpointPart> parts);

// A save that goes on behind the run. Dropping this does not stop it: it is finished before its
// engine is destroyed, and before the process exits. Safe from several threads.
class PendingSave {
 public:
  // One that has succeeded.
  PendingSave() = default;
  explicit PendingSave(std::shared_ptr<engine::BackgroundSave> save) : save_(std::move(save)) {}

  // Whether it has ended, well or not.
  bool done() const;
  // Returns once the checkpoint survives a crash, or says why there is none. An error that this has
  // not given is given once by the engine's next `step`, `synchronize` or save.
  absl::Status wait() const;
  // Waits, and leaves any error to be given later.
  void finish() const;

 private:
  std::shared_ptr<engine::BackgroundSave> save_;
};

// Saves the parts as they are after the steps so far, and waits neither for their updates nor for
// the drive. Whatever is done to them afterwards does not show in the checkpoint. Each `copy` is
// called before this returns.
//
// It waits for the engine's earlier save. It needs spill space for a second copy of what it saves,
// and without that it says so in a notice and blocks.
absl::StatusOr<PendingSave> save_checkpoint_async(const std::filesystem::path& path,
                                                  std::span<const CheckpointPart> parts);

// An open checkpoint. It is unaffected if the folder is replaced or removed. Several threads take
// turns at it. kDataLoss means that it is damaged, and kUnimplemented that a newer Spillway wrote
// it.
class CheckpointReader {
 public:
  // Checks the manifest, and the size and header of each file. It first waits for a save to `path`
  // that this process has under way.
  static absl::StatusOr<CheckpointReader> open(const std::filesystem::path& path);

  CheckpointReader(CheckpointReader&&) noexcept;
  CheckpointReader& operator=(CheckpointReader&&) noexcept;
  ~CheckpointReader();

  // These are sorted by name.
  std::vector<std::string> parts() const;
  std::vector<std::string> states(const std::string& part) const;
  // As that rank would load them, in the order in which they are stored.
  absl::StatusOr<std::vector<StoredTensor>> tensors(const std::string& part, int rank = 0) const;
  // The names of those that have masters.
  std::vector<std::string> tensors_with_masters(const std::string& part) const;
  // How many saved it. What they did not share, rank R gets from rank R % ranks().
  int ranks() const;
  absl::StatusOr<std::string> bytes(const std::string& part, int rank = 0) const;

  // Checks the part's weights, and gives `take` the masters of those tensors, a piece at a time.
  using TakeMasters = std::function<absl::Status(const std::string& name, uint64_t offset_elements,
                                                 std::span<const float> masters)>;
  absl::Status read_masters(const std::string& part, std::span<const std::string> names,
                            const TakeMasters& take, int rank = 0) const;

  // Reads every byte, and checks it.
  absl::Status verify() const;
  // Gives the tensors and states their saved values. Each part must have just the names, shapes and
  // dtypes that it was saved with, and others may be left out. All of that and every byte are
  // checked before anything changes. If a drive fails after that, the engine's error is final.
  absl::Status load(std::span<const CheckpointPart> parts) const;

 private:
  struct Impl;
  explicit CheckpointReader(std::unique_ptr<Impl> impl);
  std::unique_ptr<Impl> impl_;
};

// Opens it, and then as CheckpointReader::load. Steps of other threads wait for it.
absl::Status load_checkpoint(const std::filesystem::path& path,
                             std::span<const CheckpointPart> parts);

// The last one saved in `folder` that passes `verify`, or none if there is no such one or no
// folder. A notice names each that is passed over. It first waits for this process's saves there.
std::optional<std::filesystem::path> newest_checkpoint(const std::filesystem::path& folder);
// Removes the checkpoints in `folder` that are older than the last `count` that pass `verify`.
absl::Status keep_last_checkpoints(const std::filesystem::path& folder, int count);

}  // namespace spillway
