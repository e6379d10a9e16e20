#include "core/read_ahead.h"

#include <gtest/gtest.h>

namespace spillway {
namespace {

TEST(ReadAhead, AsksForEachItemOnceAndKeepsItsDepth) {
  ReadAhead window;
  std::vector<size_t> asked;
  for (size_t at = 0; at < 6; ++at) {
    window.fill(25, [&](size_t ahead) -> std::optional<uint64_t> {
      if (at + ahead == 6) return std::nullopt;
      asked.push_back(at + ahead);
      return 10;
    });
    EXPECT_EQ(window.bytes(), 10 * std::min<size_t>(3, 6 - at));
    window.pop();
  }
  EXPECT_EQ(asked, (std::vector<size_t>{0, 1, 2, 3, 4, 5}));
}

}  // namespace
}  // namespace spillway
