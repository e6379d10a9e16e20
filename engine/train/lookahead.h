// Does the reading and the arithmetic of the next update while backward is still running.
//
// A piece of state that will only gain an entry in its log does not need the clip scale yet, and
// its new weights hardly depend on it. So once a gradient looks complete, its pieces are replayed
// under a guess of the update's inputs, and each gives a patch for its weights. This changes
// nothing that anyone can see. An update whose inputs the guess covers applies the patches instead
// of reading the state. Any other drops them, so there is never anything to undo.
//
// The newest gradient goes first, and only while the drive has room. So what is left for the next
// forward pass is spread over the layers, as the pieces whose turn it is to fold are.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>
#include <thread>

#include "core/stopwatch.h"
#include "engine/train/guesser.h"
#include "engine/train/pipeline.h"
#include "engine/train/spare_cores.h"

namespace spillway::engine {

// Safe from several threads.
class Lookahead {
 public:
  Lookahead(tier::TensorStore& store, const tier::OptionalDevice& device, const Schedule& schedule,
            const Logs& logs);
  ~Lookahead();

  // Call it once more of a gradient has been handed in. `values` are all that it has now.
  void offer(const Tensor& gradient, const Operand& values)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(gradient.mutex);
  // Call it before a gradient's values change. Nothing here reads them once it returns.
  void withdraw(const Tensor& gradient) ABSL_EXCLUSIVE_LOCKS_REQUIRED(gradient.mutex);

  // A step calls these in this order, unless it is a rehearsal. One that is skipped takes nothing.
  void begin_step();
  // Gives the update the patches that hold for it, and makes a guess about the `next` one. The
  // gradient had been handed `added_elements` in all, and is taken for complete when it next has.
  void take(Update& update, const Tensor& gradient, uint64_t added_elements,
            const optim::UpdateInputs& next);
  void end_step(bool skipped);

  // Waits until all that can be worked out ahead has been.
  void finish();
  // Drops all patches, and makes no more until the next step. Says whether it had room for any.
  bool give_way();
  void report(Stats& stats) const;

 private:
  struct Draft;
  using DraftPtr = std::shared_ptr<Draft>;
  struct Task {
    DraftPtr draft;
    size_t piece = 0;
    uint64_t bytes = 0;  // that were asked of the drive
  };

  // Null unless some state expects that gradient.
  DraftPtr draft_for(const Tensor& gradient) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns its patches, once no worker has it any more.
  std::vector<StoredPatch> close(Draft& draft) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void discard(Draft& draft) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void clear_queue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void fetch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<Task> next_task(int worker);
  void work(int worker);
  void run(const Task& task);

  tier::TensorStore& store_;
  const tier::OptionalDevice& device_;
  const Schedule& schedule_;
  const Logs& logs_;
  const std::optional<bool> wanted_;

  mutable Mutex mutex_{LockLevel::kLookahead};
  CondVar has_work_;
  CondVar task_done_;
  // By the weights, which several states may share.
  absl::flat_hash_map<TensorId, std::vector<DraftPtr>> drafts_ ABSL_GUARDED_BY(mutex_);
  // Null while nothing may be worked out.
  std::shared_ptr<PatchStore> patches_ ABSL_GUARDED_BY(mutex_);
  bool full_ ABSL_GUARDED_BY(mutex_) = false;
  Tick step_due_ ABSL_GUARDED_BY(mutex_) = 0;
  // The drafts with pieces to go, the newest last, and the pieces whose state has been asked for.
  std::vector<DraftPtr> stack_ ABSL_GUARDED_BY(mutex_);
  std::deque<Task> fetched_ ABSL_GUARDED_BY(mutex_);
  uint64_t fetched_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int tasks_in_hand_ ABSL_GUARDED_BY(mutex_) = 0;
  Stopwatch age_;
  SpareCores spare_cores_ ABSL_GUARDED_BY(mutex_);
  int active_workers_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // Since the last step.
  bool guessed_ ABSL_GUARDED_BY(mutex_) = false;
  bool guessed_wrong_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> workers_ ABSL_GUARDED_BY(mutex_);

  std::atomic<uint64_t> guessed_steps_ = 0;
  std::atomic<uint64_t> wrong_guesses_ = 0;
};

}  // namespace spillway::engine
