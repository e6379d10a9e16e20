// What the rest of this layer knows of a step that an optimizer takes with its own code. See
// libtorch/dispatch/streamed_step.h for what happens within one.
#pragma once

#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <chrono>
#include <utility>

#include "libtorch/platform/internals.h"

namespace spillway::libtorch {

class StepScope {
 public:
  using Clock = std::chrono::steady_clock;
  // Since when a step's thread has been in the user's code, with no operation or turn under way.
  // That goes on while the step is paused.
  using IdleSince = std::atomic<Clock::time_point>;
  static constexpr Clock::time_point kNotIdle = Clock::time_point::max();

  // If this thread has a step, paused or not, it does not count as idle while one exists.
  class Busy {
   public:
    Busy() : was_idle_(innermost != nullptr && innermost->idle_since_.load() != kNotIdle) {
      if (was_idle_) set_idle_since(kNotIdle);
    }
    Busy(Busy&& other) noexcept : was_idle_(std::exchange(other.was_idle_, false)) {}
    Busy& operator=(Busy&&) = delete;
    ~Busy() {
      if (was_idle_) set_idle_since(Clock::now());
    }

   private:
    bool was_idle_;
  };

  // Runs what the step has put off, and has this thread work as outside one while it lasts.
  class Pause {
   public:
    Pause() {
      if (running == nullptr) return;
      const Busy busy;
      running->flush();
      paused_ = running->number_;
      running->leave();
    }
    Pause(Pause&& other) noexcept : paused_(std::exchange(other.paused_, 0)) {}
    Pause& operator=(Pause&&) = delete;
    // A lease that begins within a step may outlast it.
    ~Pause() {
      if (innermost != nullptr && innermost->number_ == paused_) innermost->enter();
    }

   private:
    uint64_t paused_ = 0;
  };

  // The one that this thread is within, or null.
  static StepScope* current() { return running; }
  virtual void flush() = 0;

 protected:
  explicit StepScope(IdleSince& idle_since) : idle_since_(idle_since) {}
  ~StepScope() = default;

  bool is_idle() const { return is_entered_ && idle_since_.load() != kNotIdle; }

  // The step's beginning and end. It must have the turn from the one to the other.
  void open() {
    outer_ = std::exchange(innermost, this);
    enter();
    set_idle_since(Clock::now());
  }
  void close() {
    set_idle_since(kNotIdle);
    leave();
    innermost = outer_;
  }

  static inline thread_local StepScope* running = nullptr;

 private:
  // One step may take another, on the weights of another Offload.
  static void set_idle_since(Clock::time_point time) {
    for (StepScope* step = innermost; step != nullptr; step = step->outer_)
      step->idle_since_ = time;
  }

  // All operations are intercepted. A backward pass stays on this thread, so that its are too.
  void enter() {
    c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
    was_included_ = c10::impl::tls_is_dispatch_key_included(kKey);
    had_threads_ = autograd.get_multithreading_enabled();
    c10::impl::tls_set_dispatch_key_included(kKey, true);
    autograd.set_multithreading_enabled(false);
    running = this;
    is_entered_ = true;
  }
  void leave() {
    c10::impl::tls_set_dispatch_key_included(kKey, was_included_);
    c10::AutogradState::get_tls_state().set_multithreading_enabled(had_threads_);
    running = nullptr;
    is_entered_ = false;
  }

  static inline thread_local StepScope* innermost = nullptr;  // of this thread, also while paused
  static inline std::atomic<uint64_t> begun = 0;

  const uint64_t number_ = ++begun;
  IdleSince& idle_since_;
  StepScope* outer_ = nullptr;
  std::atomic<bool> is_entered_ = false;
  bool was_included_ = false;
  bool had_threads_ = true;
};

}  // namespace spillway::libtorch
