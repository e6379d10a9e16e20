// std::mutex with thread-safety annotations.
//
// absl::Mutex has them built in, but the system's build of it is invisible to ThreadSanitizer.
#pragma once

#include <absl/base/thread_annotations.h>

#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>

#include "core/notice.h"

namespace spillway {

class ABSL_LOCKABLE Mutex {
 public:
  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  friend class CondVar;
  std::mutex mutex_;
};

// An exception, which can only be a failed allocation, would leave what the mutex guards half
// changed. That could give a wrong weight or a hang, so it ends the process.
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

// For code that reports its errors by throwing.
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
