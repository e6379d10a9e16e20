#include "tests/support/file_calls.h"

#include <sys/types.h>

#include <cerrno>
#include <utility>

namespace spillway::testing {
namespace {

thread_local FileCalls* watcher = nullptr;

template <typename Call>
int watched(std::string_view name, Call call, int synced_fd = -1) {
  FileCalls* const calls = std::exchange(watcher, nullptr);
  const int error = calls != nullptr && calls->before ? calls->before(name) : 0;
  errno = error;
  const int result = error == 0 ? call() : -1;
  if (result == 0 && synced_fd >= 0 && calls != nullptr && calls->after_sync) {
    calls->after_sync(synced_fd);
  }
  watcher = calls;
  return result;
}

}  // namespace

FileCalls::FileCalls() { watcher = this; }
FileCalls::~FileCalls() { watcher = nullptr; }

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are lists.
#define SPILLWAY_WRAP(name, parameters, arguments, ...)                                        \
  extern "C" int __real_##name parameters;                                                     \
  extern "C" int __wrap_##name parameters {                                                    \
    return watched(#name, [&] { return __real_##name arguments; } __VA_OPT__(, ) __VA_ARGS__); \
  }
// NOLINTEND(bugprone-macro-parentheses)

SPILLWAY_WRAP(fsync, (int fd), (fd), fd)
SPILLWAY_WRAP(fallocate, (int fd, int mode, off_t offset, off_t bytes), (fd, mode, offset, bytes))
SPILLWAY_WRAP(mkdir, (const char* path, mode_t mode), (path, mode))
SPILLWAY_WRAP(rmdir, (const char* path), (path))
SPILLWAY_WRAP(unlink, (const char* path), (path))
SPILLWAY_WRAP(link, (const char* from, const char* to), (from, to))
SPILLWAY_WRAP(rename, (const char* from, const char* to), (from, to))
SPILLWAY_WRAP(renameat2, (int from_fd, const char* from, int to_fd, const char* to, unsigned flags),
              (from_fd, from, to_fd, to, flags))
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace spillway::testing
