// A tensor's name, which may change while its buffers refer to it. Safe from several threads.
#pragma once

#include <memory>
#include <string>

#include "core/mutex.h"

namespace spillway {

class Name {
 public:
  explicit Name(std::string text) : text_(std::move(text)) {}

  std::string get() const {
    const MutexLock lock(mutex_);
    return text_;
  }
  void set(const std::string& text) {
    const MutexLock lock(mutex_);
    text_ = text;
  }

 private:
  mutable Mutex mutex_;
  std::string text_ ABSL_GUARDED_BY(mutex_);
};

using NamePtr = std::shared_ptr<Name>;

}  // namespace spillway
