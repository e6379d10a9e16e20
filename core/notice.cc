#include "core/notice.h"

#include <cstdio>
#include <cstdlib>
#include <set>

#include "core/mutex.h"

namespace spillway {

void notice(const std::string& message) {
  static Mutex mutex;
  static auto* const given = new std::set<std::string>;
  const MutexLock lock(mutex);
  if (given->insert(message).second) std::fprintf(stderr, "spillway: %s\n", message.c_str());
}

void stop_process(const char* cause) {
  std::fprintf(stderr,
               "spillway: cannot go on, because %s. The process has most likely run out of memory "
               "or address space; lower host_budget. Checkpoints are unharmed\n",
               cause);
  std::abort();
}

}  // namespace spillway
