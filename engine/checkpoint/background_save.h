// A save on a thread of its own, and how its outcome reaches the caller.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <atomic>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>

#include "core/mutex.h"
#include "core/threads.h"

namespace spillway::engine {

// A process finishes these before it exits. Safe from several threads.
class BackgroundSave {
 public:
  struct Outcome {
    absl::Status status;
    bool told = false;  // the caller gets this error by another way, or has had it
  };

  // `write` is destroyed before the save counts as done, so what it holds is free by then.
  static absl::StatusOr<std::shared_ptr<BackgroundSave>> start(std::filesystem::path target,
                                                               std::function<Outcome()> write);
  // Waits for the saves of this process whose targets match.
  static void finish_all(absl::FunctionRef<bool(const std::filesystem::path&)> matches);
  // Waits for all of them and takes their errors, of which it returns the first.
  static absl::Status take_any_error();

  bool done() const;
  void finish() const;
  absl::Status wait();
  // Its error, if it has ended with one that the caller has not had.
  absl::Status take_error();

 private:
  std::filesystem::path target_;
  const ForkWatch fork_watch_;
  std::promise<absl::Status> promise_;
  const std::shared_future<absl::Status> result_ = promise_.get_future();
  std::atomic<bool> told_ = false;  // see Outcome
};

// An engine has one at a time. Safe from several threads.
class LatestSave {
 public:
  void set(std::shared_ptr<BackgroundSave> save);
  // Waits for it, and says whether that may have freed memory or spill space since the last call.
  bool finish();
  absl::Status take_error();

 private:
  Mutex mutex_;
  std::shared_ptr<BackgroundSave> save_ ABSL_GUARDED_BY(mutex_);
  bool known_to_be_done_ ABSL_GUARDED_BY(mutex_) = true;
};

}  // namespace spillway::engine
