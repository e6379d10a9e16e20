#include "cli/write_speeds.h"

#include <gtest/gtest.h>

namespace spillway::cli {
namespace {

constexpr uint64_t kWindowBytes = 1'000'000'000;

TEST(WriteCurve, FindsWhereTheCacheEndsAndTheRateAfterIt) {
  WriteCurve curve;
  int windows = 0;
  for (; !curve.has_levelled(); ++windows) curve.add(kWindowBytes, windows < 40 ? 0.2 : 0.8);
  EXPECT_EQ(windows, 56);
  const WriteSpeeds speeds = curve.speeds();
  EXPECT_DOUBLE_EQ(speeds.burst_per_second, 5e9);
  EXPECT_DOUBLE_EQ(speeds.sustained_per_second, 1.25e9);
  EXPECT_EQ(speeds.cache_bytes, 40 * kWindowBytes);
}

TEST(WriteCurve, TakesNoPassingStallForThat) {
  WriteCurve curve;
  for (int window = 0; window < 100; ++window) {
    curve.add(kWindowBytes, window % 20 >= 15 ? 2 : 0.2);
    EXPECT_FALSE(curve.has_levelled());
  }
  EXPECT_DOUBLE_EQ(curve.speeds().sustained_per_second, 5e9);
  EXPECT_EQ(curve.speeds().cache_bytes, 0);
}

}  // namespace
}  // namespace spillway::cli
