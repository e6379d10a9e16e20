// Remembers the latest events of a store. Safe from several threads.
#pragma once

#include <array>
#include <chrono>
#include <deque>
#include <string>

#include "core/mutex.h"
#include "spillway/types.h"

namespace spillway {

class TraceLog {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr size_t kMostEvents = 100'000;

  // A span of time, or a sample of what a tier holds.
  struct Event {
    const char* kind = nullptr;
    std::string subject;
    Clock::time_point begin;
    Clock::time_point end;
    std::array<uint64_t, kRoles.size() + 1> levels{};  // of each role, and then the budget
    bool is_sample = false;
  };

  void span(const char* activity, std::string subject, Clock::time_point begin,
            Clock::time_point end = Clock::now());
  void sample(const char* tier, const PerRole<uint64_t>& bytes, uint64_t budget_bytes);
  // True at most once in a few milliseconds.
  bool sample_is_due();
  // What a trace says of the run as a whole. The counts are those of the statistics.
  struct Run {
    uint64_t prefetch_depth_bytes = 0;
    uint64_t log_length = 1;
    uint64_t updated_elements = 0;
    uint64_t ahead_elements = 0;
    uint64_t guessed_steps = 0;
    uint64_t wrong_guesses = 0;
  };
  // Ends the span of one step and begins that of the next.
  void end_step(uint64_t number, const Run& run);

  struct Contents {
    std::deque<Event> events;
    uint64_t dropped = 0;
    Run run;
  };
  Contents contents() const;
  Clock::time_point start() const { return start_; }

 private:
  void add(Event event) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Clock::time_point start_ = Clock::now();
  mutable Mutex mutex_;
  Contents contents_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point next_sample_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point step_began_ ABSL_GUARDED_BY(mutex_) = start_;
};

}  // namespace spillway
