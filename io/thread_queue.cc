// The queue for machines without io_uring: blocking calls on a few threads.
#include <pthread.h>

#include <algorithm>
#include <deque>
#include <iterator>
#include <system_error>
#include <thread>

#include "core/mutex.h"
#include "io/backends.h"
#include "io/transfer.h"

namespace spillway::io {
namespace {

constexpr int kMaxThreads = 16;

class ThreadQueue final : public Queue {
 public:
  explicit ThreadQueue(std::vector<FileRef> files) : files_(std::move(files)) {}

  ~ThreadQueue() override {
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
    }
    work_arrived_.notify_all();
    for (std::thread& worker : workers_) worker.join();
  }

  absl::Status start(int threads) {
    try {
      for (int i = 0; i < threads; ++i) workers_.emplace_back([this] { work(); });
    } catch (const std::system_error& error) {
      return absl::ResourceExhaustedError(
          "cannot start " + std::to_string(threads) + " I/O threads: " + error.what() +
          "; lower queue_depth, or raise the limit on threads (ulimit -u)");
    }
    return absl::OkStatus();
  }

  void submit(std::span<const Request> requests) override {
    {
      const MutexLock lock(mutex_);
      waiting_.insert(waiting_.end(), requests.begin(), requests.end());
    }
    for (size_t i = 0; i < requests.size(); ++i) work_arrived_.notify_one();
  }

  void reap(std::vector<Completion>& completions) override {
    const MutexLock lock(mutex_);
    while (finished_.empty() && !woken_) reapable_.wait(mutex_);
    woken_ = false;
    std::move(finished_.begin(), finished_.end(), std::back_inserter(completions));
    finished_.clear();
  }

  void wake() override {
    const MutexLock lock(mutex_);
    woken_ = true;
    reapable_.notify_one();
  }

  uint64_t register_memory(std::span<std::byte> /*memory*/) override { return 0; }
  std::string name() const override { return "threads"; }

 private:
  void work() {
    pthread_setname_np(pthread_self(), "spillway-io");
    while (const std::optional<Request> request = next_request()) {
      Completion completion{request->tag, run_blocking(Transfer(*request, files_))};
      {
        const MutexLock lock(mutex_);
        finished_.push_back(std::move(completion));
      }
      reapable_.notify_one();
    }
  }

  // Nothing once the queue is stopping and every request has been started.
  std::optional<Request> next_request() {
    const MutexLock lock(mutex_);
    while (waiting_.empty() && !stopping_) work_arrived_.wait(mutex_);
    if (waiting_.empty()) return std::nullopt;
    const Request request = waiting_.front();
    waiting_.pop_front();
    return request;
  }

  const std::vector<FileRef> files_;
  std::vector<std::thread> workers_;

  Mutex mutex_;
  CondVar work_arrived_;
  CondVar reapable_;
  std::deque<Request> waiting_ ABSL_GUARDED_BY(mutex_);
  std::vector<Completion> finished_ ABSL_GUARDED_BY(mutex_);
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Queue>> make_thread_queue(const QueueOptions& options) {
  auto queue = std::make_unique<ThreadQueue>(options.files);
  if (absl::Status status = queue->start(std::min(options.depth, kMaxThreads)); !status.ok()) {
    return status;
  }
  return queue;
}

}  // namespace spillway::io
