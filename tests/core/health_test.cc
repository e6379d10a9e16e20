#include "core/health.h"

#include <gtest/gtest.h>

namespace spillway {
namespace {

TEST(Health, KeepsTheFirstFinalErrorAndWakesItsWatchers) {
  Health health;
  int woken = 0;
  const Health::Watch watch(health, [&] { ++woken; });
  EXPECT_TRUE(health.fail(absl::OkStatus()).ok());
  EXPECT_EQ(woken, 0);

  const absl::Status first = absl::DataLossError("first");
  EXPECT_EQ(health.fail(first), first);
  EXPECT_EQ(woken, 1);
  EXPECT_EQ(health.fail(absl::InternalError("second")), first);
  health.resume();
  EXPECT_EQ(health.status(), first);
}

TEST(Health, ASuspensionEndsWhenItIsResumed) {
  Health health;
  health.suspend(absl::UnavailableError("the drive is busy"));
  EXPECT_TRUE(absl::IsUnavailable(health.status()));
  EXPECT_TRUE(health.final_error().ok());
  health.resume();
  EXPECT_TRUE(health.status().ok());
}

}  // namespace
}  // namespace spillway
