#include "core/lock_order.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

namespace spillway {
namespace {

// It needs no destructor, so it still works while a thread or the process ends.
struct HeldLocks {
  std::array<const LockIdentity*, static_cast<size_t>(LockLevel::kLeaf) + 2> locks;
  size_t count;
};
thread_local HeldLocks held_locks;

}  // namespace

std::atomic<bool> checks_lock_order = std::getenv("SPILLWAY_CHECK_LOCKS") != nullptr;

void note_locking(const LockIdentity& lock) {
  auto& [locks, count] = held_locks;
  for (size_t i = 0; i < count; ++i) {
    const LockIdentity& held = *locks[i];
    if (held.level < lock.level || (held.level == lock.level && lock.level == LockLevel::kStorage))
      continue;
    std::fprintf(stderr,
                 "spillway: the lock of level %d in %s is taken while that of level %d in %s is "
                 "held, against the order in core/lock_order.h\n",
                 static_cast<int>(lock.level), lock.file, static_cast<int>(held.level), held.file);
    std::abort();
  }
  locks.at(count++) = &lock;
}

void note_unlocked(const LockIdentity& lock) {
  auto& [locks, count] = held_locks;
  count = std::remove(locks.begin(), locks.begin() + count, &lock) - locks.begin();
}

}  // namespace spillway
