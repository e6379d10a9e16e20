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
  // Since when a step's thread has been in the optimizer's own code, with no operation under way.
  using IdleSince = std::atomic<Clock::time_point>;
  static constexpr Clock::time_point kNotIdle = Clock::time_point::max();

  // The step's own thread does not count as idle while one exists.
  class Busy {
   public:
    explicit Busy(const StepScope& step)
        : since_(step.idle_since_), was_idle_(since_.exchange(kNotIdle) != kNotIdle) {}
    ~Busy() { since_ = was_idle_ ? Clock::now() : kNotIdle; }
    Busy(const Busy&) = delete;
    Busy& operator=(const Busy&) = delete;

   private:
    IdleSince& since_;
    const bool was_idle_;
  };

  // Runs what the step has put off, and has this thread work as outside one while it lasts.
  class Pause {
   public:
    Pause() : paused_(running) {
      if (paused_ == nullptr) return;
      paused_->flush();
      was_idle_ = paused_->is_idle();
      paused_->leave();
    }
    Pause(Pause&& other) noexcept
        : paused_(std::exchange(other.paused_, nullptr)), was_idle_(other.was_idle_) {}
    Pause& operator=(Pause&&) = delete;
    ~Pause() {
      if (paused_ != nullptr) paused_->enter(was_idle_);
    }

   private:
    StepScope* paused_;
    bool was_idle_ = false;
  };

  // The one that this thread is within, or null.
  static StepScope* current() { return running; }
  virtual void flush() = 0;

 protected:
  explicit StepScope(IdleSince& idle_since) : idle_since_(idle_since) {}
  ~StepScope() = default;

  bool is_idle() const { return is_entered_ && idle_since_.load() != kNotIdle; }

  // All operations are intercepted. A backward pass stays on this thread, so that its are too.
  void enter(bool is_idle) {
    c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
    was_included_ = c10::impl::tls_is_dispatch_key_included(kKey);
    had_threads_ = autograd.get_multithreading_enabled();
    c10::impl::tls_set_dispatch_key_included(kKey, true);
    autograd.set_multithreading_enabled(false);
    running = this;
    is_entered_ = true;
    idle_since_ = is_idle ? Clock::now() : kNotIdle;
  }
  void leave() {
    c10::impl::tls_set_dispatch_key_included(kKey, was_included_);
    c10::AutogradState::get_tls_state().set_multithreading_enabled(had_threads_);
    running = nullptr;
    is_entered_ = false;
    idle_since_ = kNotIdle;
  }

  static inline thread_local StepScope* running = nullptr;

 private:
  IdleSince& idle_since_;
  std::atomic<bool> is_entered_ = false;
  bool was_included_ = false;
  bool had_threads_ = true;
};

}  // namespace spillway::libtorch
