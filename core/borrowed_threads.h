// Threads that a framework lends to the engine, for work that its caller waits for.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <utility>

namespace spillway {

// While one exists, the thread that made it shares its work with the framework's threads.
class BorrowedThreads {
 public:
  // Does item `index`, and does not throw.
  using Work = absl::FunctionRef<void(size_t index)>;
  // Does each of `count` items once, on any threads, and returns when all are done.
  using Split = void (*)(size_t count, Work work);

  explicit BorrowedThreads(Split split) : outer_(std::exchange(current(), split)) {}
  BorrowedThreads(const BorrowedThreads&) = delete;
  BorrowedThreads& operator=(const BorrowedThreads&) = delete;
  ~BorrowedThreads() { current() = outer_; }

  static bool present() { return current() != nullptr; }
  // Without any, the caller does the items in order.
  static void share(size_t count, Work work) {
    if (count > 1 && present()) return current()(count, work);
    for (size_t index = 0; index < count; ++index) work(index);
  }

 private:
  static Split& current() {
    static thread_local Split split = nullptr;
    return split;
  }

  const Split outer_;
};

}  // namespace spillway
