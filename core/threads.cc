#include "core/threads.h"

#include <pthread.h>

#include <atomic>
#include <cfenv>
#include <csignal>
#include <utility>

namespace spillway {
namespace {

std::atomic<unsigned> forks{0};

}  // namespace

std::thread start_thread(const char* name, std::function<void()> body) {
  return std::thread([name, body = std::move(body)] {
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), name);
    std::fesetenv(FE_DFL_ENV);
    body();
  });
}

ForkWatch::ForkWatch() : generation_(forks.load()) {
  [[maybe_unused]] static const int watching = pthread_atfork(nullptr, nullptr, [] { ++forks; });
}

bool ForkWatch::in_child() const { return forks.load(std::memory_order_relaxed) != generation_; }

}  // namespace spillway
