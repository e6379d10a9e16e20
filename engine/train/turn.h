// Lets one thread at a time step, scale, plan, save or load, and says whether a plan is being made.
#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>

#include "core/health.h"
#include "spillway/stats.h"

namespace spillway::engine {

class Turns {
 public:
  using Turn = std::unique_lock<std::recursive_mutex>;
  // What is known of the steps of a plan, which move as many bytes as ever and change none.
  struct Rehearsal {
    // A step sets this, if it is empty, before its updates start and while the disk is idle.
    std::optional<Stats> stats_before_update;
  };

  explicit Turns(const Health& health) : health_(health) {}

  // A thread takes this before any other lock, and may take it again. While a plan is being made,
  // other threads are refused, since the plan may be waiting for the very thread that asks.
  absl::StatusOr<Turn> take() {
    if (health_.forked()) return health_.status();
    if (const std::thread::id planner = planner_;
        planner != std::thread::id() && planner != std::this_thread::get_id()) {
      return absl::FailedPreconditionError(
          "another thread is making a plan, during which no step would count; wait for it to end");
    }
    return Turn(mutex_);
  }

  // These are for the thread that has the turn. The rehearsal is null unless a plan is being made.
  Rehearsal* rehearsal() const { return rehearsal_; }
  void set_rehearsal(Rehearsal* rehearsal) {
    rehearsal_ = rehearsal;
    planner_ = rehearsal == nullptr ? std::thread::id() : std::this_thread::get_id();
  }

 private:
  const Health& health_;
  std::recursive_mutex mutex_;
  std::atomic<std::thread::id> planner_;
  Rehearsal* rehearsal_ = nullptr;
};

}  // namespace spillway::engine
