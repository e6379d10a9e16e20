// Whether an engine can still work, and who is woken when it cannot.
#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <functional>
#include <vector>

#include "core/mutex.h"
#include "core/threads.h"

namespace spillway {

// Background work has no caller to give its errors to, so it reports them here, and every later
// call returns them. Safe from several threads.
class Health {
 public:
  // While this exists, `wake` is called after each error. It should wake the threads that wait for
  // work which that error has stopped.
  class Watch {
   public:
    Watch(Health& health, std::function<void()> wake);
    ~Watch();
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

   private:
    friend class Health;
    Health& health_;
    const std::function<void()> wake_;
  };

  bool forked() const { return fork_watch_.in_child(); }
  // Why no call can succeed now: a final error, a suspension, or that this is a forked child.
  absl::Status status() const;
  // OK unless there is one.
  absl::Status final_error() const;

  // Makes an error final, unless one is already, and returns the final one. It passes OK through.
  absl::Status fail(const absl::Status& error);
  // Stops the engine for an error that has left all its data intact, until `resume`.
  void suspend(const absl::Status& error);
  // It does not undo a final error.
  void resume();

 private:
  void wake_watchers();

  const ForkWatch fork_watch_;
  std::atomic<bool> has_error_ = false;
  mutable Mutex mutex_;
  absl::Status final_ ABSL_GUARDED_BY(mutex_);
  absl::Status suspension_ ABSL_GUARDED_BY(mutex_);

  Mutex watchers_mutex_{LockLevel::kHealthWatchers};
  std::vector<const Watch*> watchers_ ABSL_GUARDED_BY(watchers_mutex_);
};

}  // namespace spillway
