#include <gtest/gtest.h>

#include "core/mutex.h"

namespace spillway {
namespace {

void lock_both(LockLevel outer_level, LockLevel inner_level) {
  checks_lock_order = true;
  Mutex outer(outer_level);
  Mutex inner(inner_level);
  const MutexLock first(outer);
  const MutexLock second(inner);
}

TEST(LockOrder, ALockOutOfOrderEndsTheProcessAndIsNamed) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  lock_both(LockLevel::kTensor, LockLevel::kChunkCache);
  EXPECT_DEATH(lock_both(LockLevel::kChunkCache, LockLevel::kTensor),
               "lock_order_test.cc is taken while .* is held");
  EXPECT_DEATH(lock_both(LockLevel::kTensor, LockLevel::kTensor), "against the order");
}

}  // namespace
}  // namespace spillway
