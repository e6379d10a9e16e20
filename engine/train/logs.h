// Decides which states have a log and how long it is, and takes the logs away when room is short.
#pragma once

#include "engine/schedule/host_copies.h"
#include "engine/train/log_length.h"
#include "engine/train/patch_store.h"
#include "engine/train/state_log.h"

namespace spillway::engine {

// Safe from several threads. Whoever passes it a state holds the engine's turn.
class Logs {
 public:
  // A parameter that is about to be updated.
  struct Candidate {
    Tensor* weights;
    State* state;
    UpdateTarget target;
    RuleOptions options;
  };

  Logs(tier::TensorStore& store, const HostCopies& copies) : store_(store), copies_(copies) {}

  // Folds and ends the logs that would be out of date after that update: one of the same state
  // for other arrays, and those of other states for the same weights.
  absl::Status end_conflicts(const Candidate& candidate);
  // Whether `resize` may have anything to do.
  bool in_play() const;
  // Gives the states of a step their logs. They must not overlap. A rehearsal reserves the room for
  // them, and makes none.
  void resize(std::span<const Candidate> candidates, bool rehearsal);

  // The room for what is worked out ahead, which comes and goes with the logs. It may be null.
  std::shared_ptr<PatchStore> patches() const;

  // No log gets another entry until the next step.
  void pause();
  // Folds and ends all logs, and says whether there were any.
  absl::StatusOr<bool> end_all();
  // The same for a tier that is short of room. Later logs are shorter, until `forget_limit`.
  bool give_way();
  void forget_limit() { limit_ = kMaxLogLength; }

  // A thread has taken that long to pass the kernel over that many elements.
  void note_passes(uint64_t elements, double cpu_seconds);
  int length() const { return length_; }
  // What the logs of the last rehearsal would add to the traffic, if that much state spilled.
  DiskTraffic rehearsed_change(uint64_t spilled_bytes) const;
  void report(Stats& stats) const;

 private:
  struct Wish;

  std::vector<Wish> wishes_of(std::span<const Candidate> candidates)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void follow_rates(const tier::DriveRates& drive) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool reserve(std::span<const Wish> wishes, int longest, uint64_t more_chunks = 0) const;
  // Returns how many chunks a new room for patches should have, or zero for no new one.
  uint64_t reserve_patches(std::span<const Wish> wishes, int longest)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  LogPtr make_log(const Candidate& candidate) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  tier::TensorStore& store_;
  const HostCopies& copies_;
  LogCounters counters_;
  std::atomic<int> length_ = 1;
  std::atomic<int> limit_ = kMaxLogLength;
  std::atomic<uint64_t> passed_elements_ = 0;
  std::atomic<double> pass_seconds_ = 0;

  // It is held while the logs are folded.
  mutable Mutex mutex_{LockLevel::kLogs};
  std::vector<std::weak_ptr<StateLog>> all_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<PatchStore> patches_ ABSL_GUARDED_BY(mutex_);
  uint64_t next_stripe_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t packed_elements_ ABSL_GUARDED_BY(mutex_) = 0;
  // The rates that lengths are chosen by. They follow the measured ones only in large steps.
  tier::DriveRates drive_ ABSL_GUARDED_BY(mutex_);
  double element_seconds_ ABSL_GUARDED_BY(mutex_) = 0;
  // If all the state of the last rehearsal spilled, and how much that is.
  DiskTraffic rehearsed_change_ ABSL_GUARDED_BY(mutex_);
  double rehearsed_state_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace spillway::engine
