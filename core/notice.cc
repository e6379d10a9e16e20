#include "core/notice.h"

#include <cstdio>
#include <set>

#include "core/mutex.h"

namespace spillway {

void notice(const std::string& message) {
  static Mutex mutex;
  static auto* const given = new std::set<std::string>;
  const MutexLock lock(mutex);
  if (given->insert(message).second) std::fprintf(stderr, "spillway: %s\n", message.c_str());
}

}  // namespace spillway
