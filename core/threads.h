// Background threads, and what becomes of them in a forked child.
#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <thread>

namespace spillway {

// `name` shows in profilers; it has at most 15 characters. The thread takes no process signals,
// and starts with default rounding and denormals whatever its creator had set. The error says that
// the system gives no more threads.
absl::StatusOr<std::thread> try_start_thread(const char* name, std::function<void()> body);

// Whether that has started the calling thread.
bool is_background_thread();

// Tells whether this is a forked child of the process that made the object. A child has none of the
// background threads or pinned memory, and shares the ring, so it must leave them all alone.
class ForkWatch {
 public:
  ForkWatch();
  bool in_child() const;

 private:
  unsigned generation_;
};

}  // namespace spillway
