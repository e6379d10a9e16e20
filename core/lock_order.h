// The order in which locks are taken, and the check that holds every thread to it.
#pragma once

#include <atomic>

namespace spillway {

// A thread that holds a lock may take only those that come later in this list. Turns, which are
// held for a whole step, save or barrier, come before them all.
enum class LockLevel {
  // libtorch/
  kLateMasters,
  kActivation,
  kRuntime,
  kActivationList,
  kCollectiveCalls,
  // This is the only level that may be held twice: a cast's storage, and then that of its source.
  kStorage,
  kDeferredFill,
  kStorageTable,
  kRuntimeList,
  // engine/
  kBudgets,
  kGradientMark,
  kShard,
  kTensor,
  kRewrite,
  kSchedule,
  kGatherer,
  kMasterRoom,
  // tier/device/
  kDownloads,
  kUploads,
  kUploadStream,
  kReplicas,
  // The logs of engine/train/ give way whenever a tier is short of room.
  kLogs,
  kLookahead,
  // A final error may be found under any of the locks above, and wakes the two below this one.
  kHealthWatchers,
  kPipeline,
  kExchange,
  kStateLog,
  // tier/host/ and tier/disk/
  kLazyCopy,
  kHostLimit,
  kTensorStore,
  kChunkCache,
  kMover,
  kPinnedRanges,
  // io/
  kSourceFile,
  // core/
  kTraceList,
  kTraceFile,
  // Nothing is locked while one of these is held.
  kLeaf,
};

struct LockIdentity {
  LockLevel level;
  const char* file;  // in which it is declared
};

// While this is set, taking a lock out of order ends the process, with a message that names both.
// It starts as true if the environment has SPILLWAY_CHECK_LOCKS, as it has in the tests.
extern std::atomic<bool> checks_lock_order;
void note_locking(const LockIdentity& lock);
void note_unlocked(const LockIdentity& lock);

}  // namespace spillway
