#include "io/file_watch.h"

#include <absl/container/flat_hash_map.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "core/mutex.h"
#include "core/threads.h"
#include "io/unique_fd.h"

namespace spillway::io {
namespace {

// A user has only a few queues, so all watches share one. Those of one file share a number too.
struct WatchQueue {
  struct Watched {
    FileWatch::Counts counts;
    int users = 0;
  };

  const UniqueFd fd{inotify_init1(IN_NONBLOCK | IN_CLOEXEC)};
  const ForkWatch fork_watch;  // a child has the same queue, and leaves it to its parent
  Mutex mutex;
  absl::flat_hash_map<int, Watched> by_number ABSL_GUARDED_BY(mutex);

  // The events of a file's own watch have no name, and so are all of one size.
  void take_events() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    for (inotify_event event{}; read(fd.get(), &event, sizeof event) == sizeof event;) {
      if ((event.mask & IN_Q_OVERFLOW) != 0) {
        // A write may have been among the events that are lost.
        for (auto& [number, watched] : by_number) ++watched.counts.writes;
      }
      const auto found = by_number.find(event.wd);
      if (found == by_number.end()) continue;
      FileWatch::Counts& counts = found->second.counts;
      ++((event.mask & IN_MODIFY) != 0 ? counts.writes : counts.others);
    }
  }
};

// Never destroyed, since another thread may be reading as the process ends.
WatchQueue& watch_queue() {
  static auto* const instance = new WatchQueue;
  return *instance;
}

}  // namespace

FileWatch::FileWatch(const char* path) {
  WatchQueue& queue = watch_queue();
  if (queue.fork_watch.in_child()) return;
  const UnwindableLock lock(queue.mutex);
  watch_ = inotify_add_watch(queue.fd.get(), path, IN_MODIFY | IN_ATTRIB | IN_MOVE_SELF);
  if (watch_ < 0) return;
  queue.take_events();
  WatchQueue::Watched& watched = queue.by_number[watch_];
  ++watched.users;
  before_ = watched.counts;
}

FileWatch::~FileWatch() {
  WatchQueue& queue = watch_queue();
  if (watch_ < 0 || queue.fork_watch.in_child()) return;
  const MutexLock lock(queue.mutex);
  if (--queue.by_number.at(watch_).users > 0) return;
  queue.by_number.erase(watch_);
  inotify_rm_watch(queue.fd.get(), watch_);
  queue.take_events();
}

FileWatch::Counts FileWatch::counts() const {
  WatchQueue& queue = watch_queue();
  if (watch_ < 0 || queue.fork_watch.in_child()) return {};
  const MutexLock lock(queue.mutex);
  queue.take_events();
  const Counts& all = queue.by_number.at(watch_).counts;
  return {all.writes - before_.writes, all.others - before_.others};
}

}  // namespace spillway::io
