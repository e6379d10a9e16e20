// The queue for machines without io_uring: blocking calls on a few threads.
#include <algorithm>
#include <deque>
#include <iterator>
#include <thread>

#include "core/mutex.h"
#include "core/status.h"
#include "core/threads.h"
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
    workers_.reserve(threads);
    for (int i = 0; i < threads; ++i) {
      SPILLWAY_ASSIGN_OR_RETURN(std::thread worker,
                                try_start_thread("spillway-io", [this] { work(); }));
      workers_.push_back(std::move(worker));
    }
    return absl::OkStatus();
  }

  void submit(std::span<const Request> requests) override {
    {
      const MutexLock lock(mutex_);
      for (const Request& request : requests) waiting_.emplace_back(request, files_);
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

  void add_file(FileRef file) override { stop_read_ahead(files_.emplace_back(file)); }
  uint64_t register_memory(std::span<std::byte> /*memory*/) override { return 0; }
  std::string name() const override { return "threads"; }

 private:
  void work() {
    while (const std::optional<Transfer> transfer = next_transfer()) {
      Completion completion{transfer->request().tag, run_blocking(*transfer)};
      {
        const MutexLock lock(mutex_);
        finished_.push_back(std::move(completion));
      }
      reapable_.notify_one();
    }
  }

  // Nothing once the queue is stopping and every request has been started.
  std::optional<Transfer> next_transfer() {
    const MutexLock lock(mutex_);
    while (waiting_.empty() && !stopping_) work_arrived_.wait(mutex_);
    if (waiting_.empty()) return std::nullopt;
    Transfer transfer = std::move(waiting_.front());
    waiting_.pop_front();
    return transfer;
  }

  std::vector<FileRef> files_;
  std::vector<std::thread> workers_;

  Mutex mutex_;
  CondVar work_arrived_;
  CondVar reapable_;
  std::deque<Transfer> waiting_ ABSL_GUARDED_BY(mutex_);
  std::vector<Completion> finished_ ABSL_GUARDED_BY(mutex_);
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Queue>> make_thread_queue(const QueueOptions& options) {
  auto queue = std::make_unique<ThreadQueue>(options.files);
  SPILLWAY_RETURN_IF_ERROR(queue->start(std::min(options.depth, kMaxThreads)));
  return queue;
}

}  // namespace spillway::io
