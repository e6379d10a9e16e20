#include "engine/checkpoint/background_save.h"

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "core/notice.h"
#include "core/status.h"
#include "core/telemetry/stall_log.h"

namespace spillway::engine {
namespace {

struct AllSaves {
  Mutex mutex;
  // Each stays until it has ended, and the program has had any error of it.
  std::vector<std::shared_ptr<BackgroundSave>> started ABSL_GUARDED_BY(mutex);
};

// It is never destroyed, since an engine may outlive any static object.
AllSaves& all_saves() {
  static auto* const instance = new AllSaves;
  return *instance;
}

std::vector<std::shared_ptr<BackgroundSave>> started_saves() {
  AllSaves& all = all_saves();
  const MutexLock lock(all.mutex);
  return all.started;
}

// Whoever has started the process would otherwise take its last checkpoint for saved.
void finish_at_exit(int status, void* /*unused*/) {
  if (BackgroundSave::take_any_error().ok() || status != EXIT_SUCCESS) return;
  notice("the exit status is 1, because a save has failed and nothing has waited for it");
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

absl::StatusOr<std::shared_ptr<BackgroundSave>> BackgroundSave::start(
    std::filesystem::path target, std::function<Outcome()> write) {
  [[maybe_unused]] static const int at_exit = on_exit(&finish_at_exit, nullptr);
  auto save = std::make_shared<BackgroundSave>();
  save->target_ = std::move(target);
  const auto work = std::make_shared<std::function<Outcome()>>(std::move(write));
  SPILLWAY_ASSIGN_OR_RETURN(std::thread thread, try_start_thread("spillway-save", [save, work] {
                              StallLog::ignore_this_thread();
                              Outcome outcome = std::exchange(*work, nullptr)();
                              // The process may be ending, with nobody left to ask.
                              if (!outcome.status.ok())
                                notice(std::string(outcome.status.message()));
                              save->told_ = outcome.told || outcome.status.ok();
                              save->promise_.set_value(std::move(outcome.status));
                            }));
  thread.detach();
  AllSaves& all = all_saves();
  const MutexLock lock(all.mutex);
  std::erase_if(all.started, [](const auto& each) { return each->told_ && each->done(); });
  all.started.push_back(save);
  return save;
}

void BackgroundSave::finish_all(absl::FunctionRef<bool(const std::filesystem::path&)> matches) {
  for (const auto& save : started_saves()) {
    if (matches(save->target_)) save->finish();
  }
}

absl::Status BackgroundSave::take_any_error() {
  absl::Status untold;
  for (const auto& save : started_saves()) {
    save->finish();
    untold.Update(save->take_error());
  }
  return untold;
}

bool BackgroundSave::done() const {
  return fork_watch_.in_child() ||
         result_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void BackgroundSave::finish() const {
  if (!fork_watch_.in_child()) result_.wait();
}

absl::Status BackgroundSave::wait() {
  if (fork_watch_.in_child())
    return absl::FailedPreconditionError("only the process that began a save can wait for it");
  finish();
  told_ = true;
  return result_.get();
}

absl::Status BackgroundSave::take_error() {
  if (fork_watch_.in_child() || !done() || told_.exchange(true)) return absl::OkStatus();
  // A full drive must not pass for a budget that is too small.
  return absl::AbortedError("an earlier save has failed: " + std::string(result_.get().message()));
}

void LatestSave::set(std::shared_ptr<BackgroundSave> save) {
  const MutexLock lock(mutex_);
  save_ = std::move(save);
  known_to_be_done_ = false;
}

bool LatestSave::finish() {
  std::shared_ptr<BackgroundSave> save;
  {
    const MutexLock lock(mutex_);
    if (known_to_be_done_) return false;
    save = save_;
  }
  save->finish();
  const MutexLock lock(mutex_);
  known_to_be_done_ = save == save_;
  return true;
}

absl::Status LatestSave::take_error() {
  const MutexLock lock(mutex_);
  return save_ ? save_->take_error() : absl::OkStatus();
}

}  // namespace spillway::engine
