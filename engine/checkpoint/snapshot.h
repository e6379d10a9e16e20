// Keeps the arrays of a checkpoint as they are after the steps so far, while the run goes on.
//
// A snapshot is made of copies that share what is on disk with their originals, and get what is in
// memory only if the original is about to change. An array whose update is still under way is
// copied by the first thread that has waited for that update, which is before anyone can change it
// again.
#pragma once

#include "engine/checkpoint/array_streams.h"

namespace spillway::engine {

// Its maker holds the engines' turns until it has been taken. It then refers to no tensor or state.
class Snapshot {
 public:
  // What it copies. The rest is read where it is, and a log that is not copied is folded in place,
  // which writes all its state to the drive once more.
  enum class Scope { kEverything, kLogs, kNothing };

  // It must not move, since the files refer to it.
  explicit Snapshot(Scope scope) : scope_(scope) {}
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  // Call these in the order in which the arrays will be written.
  using Produce = std::function<absl::Status(checkpoint::Sink)>;
  absl::StatusOr<Produce> add_values(const PartEngine& engine, const PartTensor& each);
  absl::StatusOr<Produce> add_masters(const PartEngine& engine, const PartTensor& each);
  Produce add_array(const PartEngine& engine, const StatePtr& state, size_t array,
                    const std::string& name);
  // For bytes that are not in the store. `engine` has room for their copy.
  Produce add_elsewhere(const PartEngine* engine, const StoredTensor& stored, Produce produce);

  // Whether the tiers have room for the copies, with that much of their drives to spare.
  bool reserve(uint64_t free_bytes) const;
  bool has_copies() const { return !stores_.empty(); }
  absl::Status take();

 private:
  class Copy;
  // An array that gets a copy, and the tensor or the state that it belongs to.
  struct Copied {
    ArraySource* source;
    std::shared_ptr<Copy> copy;
    TensorPtr tensor;
    StatePtr state;
    bool rereadable = false;
  };

  void copy_plainly(Copied copied);
  // Makes the source a copy of that array of the log, if it has one.
  bool copy_from_log(Copied copied, const LogPtr& log, size_t place, Segment elements);
  Produce unless_changed(Produce produce, Tensor& tensor) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  static absl::Status take(const Copied& copied);

  const Scope scope_;
  ArrayStreams streams_;
  std::set<tier::TensorStore*> stores_;
  std::map<LogPtr, std::shared_ptr<Copy>> logs_;
  std::vector<Copied> copied_;
  std::vector<std::function<absl::Status()>> fills_;
};

}  // namespace spillway::engine
