#include "core/threads.h"

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <csignal>
#include <system_error>
#include <utility>

#include "core/notice.h"

namespace spillway {
namespace {

std::atomic<unsigned> forks{0};
thread_local bool in_background = false;

std::thread start_thread(const char* name, std::function<void()> body) {
  return std::thread([name, body = std::move(body)] {
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), name);
    std::fesetenv(FE_DFL_ENV);
    in_background = true;
    try {
      body();
    } catch (const std::bad_alloc&) {
      stop_process("an allocation failed in the background");
    }
  });
}

}  // namespace

absl::StatusOr<std::thread> try_start_thread(const char* name, std::function<void()> body) {
  try {
    return start_thread(name, std::move(body));
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        std::string("cannot start the thread ") + name + " (" + error.what() +
        "); raise the limit on threads (ulimit -u) or on address space (ulimit -v)");
  }
}

bool is_background_thread() { return in_background; }

ForkWatch::ForkWatch() : generation_(forks.load()) {
  [[maybe_unused]] static const int watching = pthread_atfork(nullptr, nullptr, [] { ++forks; });
}

bool ForkWatch::in_child() const { return forks.load(std::memory_order_relaxed) != generation_; }

}  // namespace spillway
