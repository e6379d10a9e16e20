// Keeps the optimizer state of one parameter as a base and a log of the updates since.
//
// The state after an update follows from the state before it, the gradient and a few numbers, and a
// gradient is far smaller than the state. So a piece of state that lives on the drive is not
// written back. The gradient is kept as an entry instead, and the next update replays the entries
// through the usual kernel, which gives the same bits. Every so often an update folds them into the
// base, by writing the state after all.
//
// The base is the parameter's own master and state arrays, with a copy of the weights of that time.
// Those arrays are therefore out of date while a piece has entries, and whoever else touches them,
// or writes the weights, folds first. The weights themselves are always current.
#pragma once

#include "engine/train/replay.h"

namespace spillway::engine {

// Of all the logs of an engine.
struct LogCounters {
  std::atomic<uint64_t> bytes = 0;
  std::atomic<uint64_t> logged_elements = 0;
  std::atomic<uint64_t> replayed_elements = 0;
  std::atomic<uint64_t> patched_elements = 0;
};

// Safe from several threads, which take turns at each piece.
class StateLog {
 public:
  // Pieces fold in turns, so that all steps cost the same. Those of one stripe fold together.
  struct Stripes {
    uint64_t first = 0;
    uint64_t elements = 1;
  };
  // The pass of one update over one piece, which is held until this is destroyed.
  class Turn;
  // What is needed to look at the state as the next update will find it.
  struct Preview {
    // The update before that one, and the count of folds when it was made.
    InputsPtr previous;
    uint64_t folds = 0;
    std::weak_ptr<tier::Buffer> gradient;
    size_t gradient_bytes = 0;  // of an element
    Tick weights_due = 0;
  };

  // It has a length of 1 until `resize`. `counters` outlive it.
  StateLog(tier::TensorStore& store, const UpdateTarget& target, Stripes stripes,
           LogCounters& counters);
  ~StateLog();

  static uint64_t piece_elements(const tier::TensorStore& store, const UpdateTarget& target);
  // Whether it is the log of just these arrays, or has retired.
  bool serves(const UpdateTarget& target) const;
  // The elements of the weights that it is about.
  const Segment range;

  // The base's weights and one array for each entry.
  std::vector<BufferPtr> buffers() const;
  // It takes the buffers that this length needs and it lacks, and frees those that it can spare.
  void resize(int length, std::span<const BufferPtr> buffers);
  // Makes the length 1, and lets go of the arrays too if there are no entries. Says whether it has.
  bool retire();
  bool retired() const;
  int length() const;
  size_t pieces() const { return divide_up(range.size(), piece_elements_); }
  Segment segment_of(size_t piece) const;

  // What the update of a segment would use now.
  Operands operands_for(const Replay& update, Segment segment, bool has_patch) const;
  // An update is about to replace all the weights, and computes most of them from the base. Those
  // that are on disk alone are dropped, so that nobody reads them ahead in vain. A piece that is
  // `patched` needs them.
  void drop_old_weights(const Operand& weights, const InputsPtr& update,
                        const std::vector<bool>& patched);

  // A piece has no preview if the next update will fold it, if it has yet to get the previous one,
  // or if anyone has called `fold` since. Otherwise this asks the drive for it, and returns the
  // bytes.
  std::optional<uint64_t> prefetch_preview(const Preview& preview, size_t piece) const;
  // Shows the piece's current state to `look`. False if it has no preview, or if the drive has
  // failed.
  bool preview(const Preview& preview, size_t piece, Tick next_step, Replay::Look look);
  // How often `fold` has been called. Whoever changes the weights or the state calls that first.
  uint64_t folds() const;

  // Brings the base up to date for those elements of the weights. A failure loses nothing.
  absl::Status fold(Segment elements, Tick next_use, Stalls& stalls);
  // Asks the drive for the start of what `fold` reads.
  void prefetch_fold(uint64_t depth_bytes) const;

  // A log over copies of all these arrays, which `start_copy` fills. See TensorStore::prepare_copy.
  std::shared_ptr<StateLog> prepare_copy() const;
  // No update of this log may be under way.
  void start_copy(StateLog& copy) const;
  // The master or one of the rule's arrays. See UpdateTarget::Place.
  Operand base(size_t place) const;

 private:
  struct PieceLog {
    LogEntries entries;
    // The last update that it has had. A step's number may come again after a checkpoint is loaded.
    InputsPtr last;
    // Someone else folds it so often that a log only costs, until this step.
    uint64_t rests_until = 0;
    uint64_t folded_at = 0;
    bool busy = false;
    // Set while the weights may have been dropped or overwritten for an update that has not ended.
    BufferPtr lost_weights;
  };

  StateLog(const StateLog& original, UpdateTarget copied, LogCounters& counters);
  bool should_append(uint64_t step, int length, size_t piece) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Adds the operands and entries of that piece's log to a pass.
  void add_entries(Replay& pass, size_t piece) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The same for an update, which may also add an entry. Says whether it does.
  bool add_log(Replay& pass, size_t piece, bool has_patch) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Whether it can become an entry without being read. Beside a patch it is then of no more use.
  bool enters_from_disk(const Operand& gradient) const;
  std::optional<Replay> preview_of(const Preview& preview, size_t piece) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Replay fold_of(size_t piece) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t prefetch_piece(size_t piece) const;
  size_t most_entries() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void set_entries(size_t piece, LogEntries entries) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  tier::TensorStore& store_;
  LogCounters& counters_;
  const uint64_t piece_elements_;
  const Stripes stripes_;
  const std::weak_ptr<tier::Buffer> weights_;

  mutable Mutex mutex_{LockLevel::kStateLog};
  mutable CondVar piece_free_;
  // It has neither the weights nor a gradient, and has the base's weights and the entries' arrays.
  UpdateTarget target_ ABSL_GUARDED_BY(mutex_);
  int length_ ABSL_GUARDED_BY(mutex_) = 1;
  bool retired_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t folds_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<PieceLog> pieces_ ABSL_GUARDED_BY(mutex_);
};

class StateLog::Turn {
 public:
  // `pass` is an update without a log, and becomes one with it. With no update it becomes a fold.
  // It loses its patch unless it adds an entry.
  Turn(StateLog& log, Replay& pass, Segment segment);
  ~Turn();
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;

  // Call it once the pass has been made.
  void commit();

 private:
  StateLog& log_;
  const Replay& pass_;
  const Segment segment_;
  const size_t piece_;
  bool appends_ = false;
};

// Folds the logs of those weights.
absl::Status fold_logs(const Tensor& weights, Segment elements, Tick next_use, Stalls& stalls)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(weights.mutex);
// Those that have elements in that range.
std::vector<LogPtr> logs_of(const Tensor& weights, Segment elements)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(weights.mutex);

}  // namespace spillway::engine
