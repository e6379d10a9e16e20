// Runs updates in the background: read the state, update it, and leave it to be written back.
#pragma once

#include <absl/container/btree_set.h>

#include <deque>
#include <thread>

#include "core/health.h"
#include "engine/train/logs.h"

namespace spillway::engine {

// One step of one parameter. It shares the gradient's buffer, so nothing is copied.
struct Update {
  // What the pass over a segment would use now.
  Operands operands_for(Segment segment, bool has_patch) const {
    return log ? log->operands_for(pass, segment, has_patch) : pass.target.operands;
  }

  std::string name;
  Replay pass;   // as it is for a segment that has no entries, and is folded at once
  LogPtr log;    // null if all segments are like that
  Tick due = 0;  // when its weights are next needed
  // What was worked out ahead, for each segment in turn. They are gone once it has been submitted.
  std::vector<StoredPatch> patches;
};

// An update is cut into tasks of one segment each. A task that cannot pin its segment has changed
// nothing, so it goes back into the queue and suspends the engine. The step can then be finished
// once the cause is gone. Safe from several threads.
class Pipeline {
 public:
  Pipeline(tier::TensorStore& store, Logs& logs, Health& health);
  // Finishes the tasks in hand and forgets the rest.
  ~Pipeline();

  // Call it before `submit`. It fails only if not even one thread can be had.
  absl::Status start_workers();
  // The updates must touch different elements, and start in this order.
  std::vector<PendingUpdatePtr> submit(std::vector<Update> updates);
  absl::Status wait_for_all(Stalls& stalls);
  // The same, with no error and for no longer than that.
  void wait_while_busy(double seconds);
  // Runs `mend` while no task is in hand. If that succeeds, it resumes the engine and the updates.
  absl::Status resume(absl::FunctionRef<absl::Status()> mend);

 private:
  class Progress;
  struct Task {
    std::shared_ptr<const Update> update;
    std::shared_ptr<Progress> progress;
    Segment segment;
    uint64_t first_weight;
    StoredPatch patch;
  };

  void work(int worker);
  std::optional<Task> take(int worker);
  absl::Status run(Task& task, Stalls& stalls);
  int active_workers() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<uint64_t> fetch(size_t ahead) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  void hurry(const Progress& progress) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status wait_until(absl::FunctionRef<bool()> done, CondVar& signal, Stalls& stalls)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  tier::TensorStore& store_;
  Logs& logs_;
  Health& health_;

  mutable Mutex mutex_{LockLevel::kPipeline};
  CondVar has_work_;
  CondVar update_done_;
  CondVar task_done_;
  std::deque<Task> queue_ ABSL_GUARDED_BY(mutex_);
  ReadAhead window_ ABSL_GUARDED_BY(mutex_);
  uint64_t tasks_in_hand_ ABSL_GUARDED_BY(mutex_) = 0;
  bool spilling_ ABSL_GUARDED_BY(mutex_) = false;
  bool drive_keeps_up_ ABSL_GUARDED_BY(mutex_) = false;  // the last task did not wait for it
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> workers_;
  const Health::Watch watch_;
};

}  // namespace spillway::engine
