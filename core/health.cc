#include "core/health.h"

namespace spillway {

Health::Watch::Watch(Health& health, std::function<void()> wake)
    : health_(health), wake_(std::move(wake)) {
  const MutexLock lock(health_.watchers_mutex_);
  health_.watchers_.push_back(this);
}

Health::Watch::~Watch() {
  const MutexLock lock(health_.watchers_mutex_);
  std::erase(health_.watchers_, this);
}

absl::Status Health::status() const {
  if (forked()) {
    return absl::FailedPreconditionError(
        "a forked child cannot use its parent's tensors; copy them out before the fork");
  }
  if (!has_error_) return absl::OkStatus();
  const MutexLock lock(mutex_);
  return final_.ok() ? suspension_ : final_;
}

absl::Status Health::final_error() const {
  if (!has_error_) return absl::OkStatus();
  const MutexLock lock(mutex_);
  return final_;
}

absl::Status Health::fail(const absl::Status& error) {
  if (error.ok()) return error;
  {
    const MutexLock lock(mutex_);
    final_.Update(error);
    has_error_ = true;
  }
  wake_watchers();
  return final_error();
}

void Health::suspend(const absl::Status& error) {
  {
    const MutexLock lock(mutex_);
    suspension_.Update(error);
    has_error_ = true;
  }
  wake_watchers();
}

void Health::resume() {
  const MutexLock lock(mutex_);
  suspension_ = absl::OkStatus();
  has_error_ = !final_.ok();
}

void Health::wake_watchers() {
  const MutexLock lock(watchers_mutex_);
  for (const Watch* watch : watchers_) watch->wake_();
}

}  // namespace spillway
