// A mutex that has a place in the order of locks, and that clang's thread-safety analysis follows.
//
// absl::Mutex offers both, but ThreadSanitizer cannot see into the system's build of it.
#pragma once

#include <absl/base/thread_annotations.h>

#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>

#include "core/lock_order.h"
#include "core/notice.h"
#include "core/stopwatch.h"

namespace spillway {

class ABSL_LOCKABLE Mutex {
 public:
  explicit Mutex(LockLevel level, const char* file = __builtin_FILE()) : identity_{level, file} {}
  // One under which nothing else is locked.
  Mutex(const char* file = __builtin_FILE()) : Mutex(LockLevel::kLeaf, file) {}

  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    if (checks_lock_order.load(std::memory_order_relaxed)) note_locking(identity_);
    mutex_.lock();
  }
  void unlock() ABSL_UNLOCK_FUNCTION() {
    if (checks_lock_order.load(std::memory_order_relaxed)) note_unlocked(identity_);
    mutex_.unlock();
  }

 private:
  friend class CondVar;
  std::mutex mutex_;
  const LockIdentity identity_;
};

// The code under this lock reports errors as statuses, so the only exception that can pass it is a
// failed allocation. That would leave the guarded data half changed, which could give a wrong
// weight or a hang. So an exception ends the process.
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_.lock();
  }
  ~MutexLock() ABSL_UNLOCK_FUNCTION() {
    if (std::uncaught_exceptions() > exceptions_) stop_process("a change of its records failed");
    mutex_.unlock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;

 private:
  Mutex& mutex_;
  const int exceptions_ = std::uncaught_exceptions();
};

// A lock for code that reports its errors by throwing, and leaves its data whole when it does.
class ABSL_SCOPED_LOCKABLE UnwindableLock {
 public:
  explicit UnwindableLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_.lock();
  }
  ~UnwindableLock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  UnwindableLock(const UnwindableLock&) = delete;
  UnwindableLock& operator=(const UnwindableLock&) = delete;

 private:
  Mutex& mutex_;
};

// Waits may end early, so call them in a loop on the condition.
class CondVar {
 public:
  void wait(Mutex& mutex) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    waiters_.wait(lock);
    lock.release();
  }

  // Adds the time that it waited to `seconds`.
  void wait(Mutex& mutex, double& seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const Stopwatch waited;
    wait(mutex);
    seconds += waited.seconds();
  }

  // False once the deadline has passed.
  bool wait_until(Mutex& mutex, std::chrono::steady_clock::time_point deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    const bool in_time = waiters_.wait_until(lock, deadline) == std::cv_status::no_timeout;
    lock.release();
    return in_time;
  }

  void notify_one() { waiters_.notify_one(); }
  void notify_all() { waiters_.notify_all(); }

 private:
  std::condition_variable waiters_;
};

}  // namespace spillway
