#include "libtorch/interleave/worker.h"

#include <condition_variable>
#include <mutex>

#include "libtorch/storage/runtime.h"

namespace spillway::libtorch {

struct Worker::State {
  // Gives the turn to the caller, and waits to get it back.
  void hand_back() {
    std::unique_lock lock(mutex);
    is_running = false;
    changed.notify_one();
    changed.wait(lock, [this] { return is_running; });
  }

  // A turn without a job ends the thread.
  void serve() {
    for (hand_back(); job; hand_back()) {
      job();
      job = nullptr;
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  bool is_running = true;
  std::function<void()> job;  // it belongs to whoever has the turn
  std::thread thread;
};

Worker::Worker() : state_(std::make_unique<State>()) {
  State& state = *state_;
  state.thread = check(try_start_thread("spillway-batch", [&state] { state.serve(); }));
  std::unique_lock lock(state.mutex);
  state.changed.wait(lock, [&] { return !state.is_running; });
}

Worker::~Worker() {
  // A child has no such thread, and would wait for it for ever.
  if (fork_watch_.in_child()) {
    std::ignore = state_.release();
    return;
  }
  {
    const std::lock_guard lock(state_->mutex);
    state_->is_running = true;
  }
  state_->changed.notify_one();
  state_->thread.join();
}

void Worker::assign(std::function<void()> job) { state_->job = std::move(job); }

bool Worker::resume(absl::FunctionRef<void()> meanwhile) {
  constexpr std::chrono::milliseconds kInterval(20);
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  state.is_running = true;
  state.changed.notify_one();
  while (!state.changed.wait_for(lock, kInterval, [&] { return !state.is_running; })) {
    lock.unlock();
    meanwhile();
    lock.lock();
  }
  return !state.job;
}

void Worker::yield() { state_->hand_back(); }

}  // namespace spillway::libtorch
