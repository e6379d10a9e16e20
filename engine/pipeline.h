// Runs Adam updates in the background: read state, update, and leave it to be written back.
#pragma once

#include <absl/container/btree_set.h>

#include <atomic>
#include <deque>
#include <thread>

#include "engine/update.h"

namespace spillway::engine {

// How much of an update is left. The pipeline's mutex guards it.
struct Progress {
  bool is_past(uint64_t end_elements) const {
    return unfinished.empty() || *unfinished.begin() >= end_elements;
  }

  uint64_t segments_queued = 0;
  // Where in the weights each of the segments left begins.
  absl::btree_set<uint64_t> unfinished;
};
using Ticket = std::shared_ptr<Progress>;

// Safe from several threads.
class Pipeline {
 public:
  Pipeline(tier::TensorStore& store, const Prefetcher& prefetcher);
  // Finishes the segments in hand and forgets the rest.
  ~Pipeline();

  // Call it before `submit`. It fails only if not even one thread can be had.
  absl::Status start_workers();
  // The updates must touch different elements, and start in this order. Returns a ticket for each.
  std::vector<Ticket> submit(std::vector<Update> updates);
  // Until that update has written every weight before `end_elements`. It hurries nothing.
  absl::Status wait_until_past(const Ticket& ticket, uint64_t end_elements);
  // The same, after moving the update to the front. Adds the time waited to `stalls`.
  absl::Status wait(const Ticket& ticket, Stalls& stalls, uint64_t end_elements = Range::kToEnd);
  absl::Status wait_for_all(Stalls& stalls);
  // The error that has stopped the updates. A segment that cannot be pinned has not been changed,
  // so it is kept with those after it, and the step can be finished once the cause is gone.
  absl::Status failure() const;
  // Runs `mend` while no segment is in hand, and goes on with the updates if that succeeds. It
  // returns an error that is final.
  absl::Status resume(absl::FunctionRef<absl::Status()> mend);
  // Makes an error final that has no caller to go to. An OK status is ignored.
  void fail(absl::Status status);

 private:
  struct Task {
    std::shared_ptr<const Update> update;
    Ticket ticket;
    Segment segment;
    uint64_t first_weight;
    uint64_t window_bytes = 0;  // its share of `fetched_bytes_`
  };

  void work(int worker);
  std::optional<Task> take(int worker);
  absl::Status run(const Task& task, Stalls& stalls);
  void put_back(Task task, absl::Status cause);
  int active_workers() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void read_ahead() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void hurry(const Ticket& ticket) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status wait_until(absl::FunctionRef<bool()> done, CondVar& signal, Stalls& stalls)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  tier::TensorStore& store_;
  const Prefetcher& prefetcher_;

  mutable Mutex mutex_;  // taken before the prefetcher's
  CondVar has_work_;
  CondVar progressed_;  // an update is done
  CondVar advanced_;    // a segment is
  // Tasks go from `waiting_` to `fetched_` when their reads are asked for, and then to a worker.
  std::deque<Task> waiting_ ABSL_GUARDED_BY(mutex_);
  std::deque<Task> fetched_ ABSL_GUARDED_BY(mutex_);
  uint64_t fetched_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t segments_left_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> failed_ = false;
  bool final_ ABSL_GUARDED_BY(mutex_) = false;
  bool spilling_ ABSL_GUARDED_BY(mutex_) = false;
  bool drive_keeps_up_ ABSL_GUARDED_BY(mutex_) = false;  // the last segment did not wait for it
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> workers_;
};

}  // namespace spillway::engine
