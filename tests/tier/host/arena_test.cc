#include "tier/host/arena.h"

#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <spillway/types.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "core/machine.h"
#include "tests/support/status.h"

namespace spillway::tier {
namespace {

using testing::error_of;
using ::testing::HasSubstr;
using testing::must;

// The kernel's VmFlags line for the mapping that holds `address`.
std::string flags_of(const void* address) {
  std::ifstream maps("/proc/self/smaps");
  bool inside = false;
  for (std::string line; std::getline(maps, line);) {
    if (inside && line.starts_with("VmFlags:")) return line;
    std::istringstream fields(line);
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    if (fields >> std::hex >> begin >> dash >> end && dash == '-') {
      const auto at = reinterpret_cast<uintptr_t>(address);
      inside = begin <= at && at < end;
    }
  }
  return "";
}

TEST(Arena, PinsNoMoreThanItIsAskedTo) {
  const uint64_t bytes = Bytes::mib(4).count() + 4096;  // just above a power of two
  const auto arena = must(Arena::create(bytes));
  EXPECT_EQ(arena->memory().size(), bytes);
  EXPECT_LE(arena->pinned_bytes(), bytes);
}

TEST(Arena, IsAlignedForHugePagesAndHiddenFromForkedChildren) {
  const auto arena = must(Arena::create(Bytes::mib(4).count()));
  const std::string flags = flags_of(arena->memory().data());
  EXPECT_EQ(reinterpret_cast<uintptr_t>(arena->memory().data()) % Bytes::mib(2).count(), 0);
  EXPECT_THAT(flags, HasSubstr(" dc"));
  EXPECT_EQ(flags.find(" hg") != std::string::npos,
            std::filesystem::exists("/sys/kernel/mm/transparent_hugepage"));
  EXPECT_EQ(flags.find(" lo") != std::string::npos, arena->pinned_bytes() > 0);
}

TEST(Arena, IsInterleavedOverTheNodesUnlessTheUserHasAPolicy) {
  if (usable_nodes().empty() || syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0) != 0) {
    GTEST_SKIP() << "this system allows no memory policies";
  }
  const auto policy_of_new_arena = [] {
    const auto arena = must(Arena::create(Bytes::mib(4).count()));
    int policy = -1;
    syscall(SYS_get_mempolicy, &policy, nullptr, 0, arena->memory().data(), MPOL_F_ADDR);
    return policy;
  };
  EXPECT_EQ(policy_of_new_arena(), MPOL_INTERLEAVE);
  ASSERT_EQ(syscall(SYS_set_mempolicy, MPOL_LOCAL, nullptr, 0), 0);
  EXPECT_EQ(policy_of_new_arena(), MPOL_DEFAULT);
  syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
}

TEST(Arena, ReleasesOnlyThePagesThatAPartCoversWhole) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const auto arena = must(Arena::create(4 * page, page));
  const std::span<std::byte> memory = arena->memory();
  std::ranges::fill(memory, std::byte{1});
  Arena::release(memory.first(page / 2));
  Arena::release(memory.subspan(page + page / 2, 2 * page));
  EXPECT_EQ(std::ranges::count(memory, std::byte{1}), 3 * page);
  EXPECT_EQ(memory[2 * page], std::byte{});
}

TEST(Arena, ABudgetBeyondTheAddressSpaceIsAnError) {
  EXPECT_THAT(error_of(Arena::create(uint64_t{1} << 60)), HasSubstr("lower host_budget"));
}

}  // namespace
}  // namespace spillway::tier
