#include <gtest/gtest.h>

#include <limits>
#include <thread>
#include <vector>

#include "core/notice.h"
#include "core/sizes.h"
#include "spillway/types.h"

namespace spillway {
namespace {

TEST(Sizes, PrintInTheLargestUnitThatFits) {
  EXPECT_EQ(to_string(Bytes()), "0 B");
  EXPECT_EQ(to_string(Bytes(1023)), "1023 B");
  EXPECT_EQ(to_string(Bytes(1024)), "1 KiB");
  EXPECT_EQ(to_string(Bytes::mib(768)), "768 MiB");
  EXPECT_EQ(to_string(Bytes::mib(1280)), "1.25 GiB");
  EXPECT_EQ(to_string(Bytes(1'000'000)), "976.6 KiB");
  EXPECT_EQ(to_string(Bytes(std::numeric_limits<uint64_t>::max())), "16 EiB");
}

TEST(Sizes, ASuggestedBudgetIsNeverTooSmall) {
  EXPECT_EQ(format_at_least(1), "1 KiB");
  EXPECT_EQ(format_at_least(1024), "1 KiB");
  EXPECT_EQ(format_at_least(1025), "2 KiB");
  EXPECT_EQ(format_at_least(Bytes::mib(8).count() - 1), "8192 KiB");
  EXPECT_EQ(format_at_least(Bytes::mib(8).count()), "8 MiB");
  EXPECT_EQ(format_at_least(Bytes::gib(5).count() + 1), "5121 MiB");
  EXPECT_EQ(format_at_least(std::numeric_limits<uint64_t>::max()), "17592186044416 MiB");
}

TEST(Notice, EachMessageIsPrintedOnceHoweverManyThreadsGiveIt) {
  // A process never forgets a notice, so each repetition of this test needs its own.
  static int repetition = 0;
  const std::string first = "first " + std::to_string(++repetition);
  const std::string second = "100%s " + std::to_string(repetition);
  ::testing::internal::CaptureStderr();
  {
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        notice(first);
        notice(second);
      });
    }
  }
  EXPECT_EQ(::testing::internal::GetCapturedStderr(),
            "spillway: " + first + "\nspillway: " + second + "\n");
}

}  // namespace
}  // namespace spillway
