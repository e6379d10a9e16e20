#include "io/spill_space.h"

#include <gmock/gmock.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include <csignal>
#include <set>

#include "tests/io/sandbox.h"
#include "tests/support/scratch.h"
#include "tests/support/status.h"

namespace spillway::io {
namespace {

namespace fs = std::filesystem;
using namespace spillway::testing;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Optional;

constexpr uint64_t kMiB = 1 << 20;

struct stat stat_of(const SpillSpace& space, size_t file = 0) {
  struct stat info{};
  EXPECT_EQ(fstat(space.files()[file].fd, &info), 0);
  return info;
}

uint64_t allocated_bytes(const SpillSpace& space, size_t file = 0) {
  return stat_of(space, file).st_blocks * 512;
}

class Spill : public ::testing::Test {
 protected:
  static std::unique_ptr<SpillSpace> open_space(std::vector<fs::path> folders,
                                                std::optional<uint64_t> budget_bytes = {}) {
    return must(SpillSpace::open(std::move(folders), kMiB, budget_bytes));
  }
  static std::string open_error(const fs::path& path) {
    return error_of(SpillSpace::open({path}, kMiB, {}));
  }
  bool folder_is(int64_t file_system) const {
    struct statfs info{};
    return statfs(folder.c_str(), &info) == 0 && info.f_type == file_system;
  }

  ScratchDir scratch;
  const fs::path folder = scratch.path();
};

TEST_F(Spill, ThePeakOutlastsAMoveToAnotherFolder) {
  const auto space = open_space({folder});
  ASSERT_TRUE(space->reserve(16).ok());
  const uint64_t peak = space->reserved_slots();
  ASSERT_TRUE(space->move_to(folder, 2).ok());
  EXPECT_LT(space->reserved_slots(), peak);
  EXPECT_EQ(space->most_reserved_slots(), peak);
}

TEST_F(Spill, ReservedSpaceIsAllocatedInANamelessFile) {
  const auto space = open_space({folder});
  EXPECT_EQ(stat_of(*space).st_size, 0);
  must(space->reserve(3));
  must(space->reserve(2));
  EXPECT_EQ(space->reserved_slots(), 3);
  EXPECT_GE(allocated_bytes(*space), 3 * kMiB);
  EXPECT_TRUE(fs::is_empty(folder));

  const FileRef file = space->files()[0];
  EXPECT_EQ(fcntl(file.fd, F_GETFD), FD_CLOEXEC);
  EXPECT_EQ((fcntl(file.fd, F_GETFL) & O_DIRECT) != 0, file.direct);
  EXPECT_TRUE(file.direct || !folder_is(EXT4_SUPER_MAGIC));
}

TEST_F(Spill, AKilledProcessLeavesNoFile) {
  const auto reserve_and_die = [&] {
    const auto space = open_space({folder});
    must(space->reserve(2));
    raise(SIGKILL);
  };
  EXPECT_EXIT(reserve_and_die(), ::testing::KilledBySignal(SIGKILL), "");
  EXPECT_TRUE(fs::is_empty(folder));
}

TEST_F(Spill, SmallIncreasesSeldomGrowTheFileAndNeverPassTheBudget) {
  constexpr uint64_t kSlots = 1000;
  constexpr uint64_t kBudget = kSlots * kAlignment + 100;
  const auto space = must(SpillSpace::open({folder}, kAlignment, kBudget));
  std::set<uint64_t> sizes;
  for (uint64_t slots = 1; slots <= kSlots; ++slots) {
    must(space->reserve(slots));
    ASSERT_GE(space->reserved_slots(), slots);
    ASSERT_LE(space->reserved_slots(), slots + slots / 8);
    sizes.insert(stat_of(*space).st_size);
  }
  EXPECT_LT(sizes.size(), kSlots / 10);
  EXPECT_EQ(*sizes.rbegin(), kSlots * kAlignment);
}

TEST_F(Spill, OverTheBudgetItNamesTheSmallestThatWouldDo) {
  const auto space = open_space({folder}, 4 * kMiB);
  must(space->reserve(2));
  EXPECT_THAT(error_of(space->reserve(9)),
              AllOf(HasSubstr("RESOURCE_EXHAUSTED"), HasSubstr("budget is 4 MiB"),
                    HasSubstr("set disk_budget to 9 MiB or more")));
  EXPECT_EQ(space->reserved_slots(), 2);
  EXPECT_EQ(error_of(open_space({folder}, 9 * kMiB)->reserve(9)), "OK");
}

TEST_F(Spill, SlotsAreDistinctAndInsideTheirFiles) {
  const auto space = open_space({folder, folder, folder});
  std::set<std::pair<uint32_t, uint32_t>> taken;
  for (uint64_t slots = 1; slots <= 12; ++slots) {
    must(space->reserve(slots));
    space->give_back(space->take());
    const Slot slot = space->take();
    EXPECT_TRUE(taken.emplace(slot.file, slot.index).second);
    EXPECT_LE((slot.index + 1) * kMiB, stat_of(*space, slot.file).st_size);
  }
  for (size_t file = 0; file < 3; ++file) EXPECT_EQ(stat_of(*space, file).st_size, 4 * kMiB);
}

TEST_F(Spill, AMissingFolderOrAFileIsNamedWithTheRemedy) {
  const fs::path path = folder / "nvme";
  const auto names_it = AllOf(HasSubstr(path.string()), HasSubstr("set spill_dirs"));
  EXPECT_THAT(open_error(path), AllOf(names_it, HasSubstr("does not exist")));
  std::ofstream(path) << "a file";
  EXPECT_THAT(open_error(path), AllOf(names_it, HasSubstr("is not a folder")));
}

TEST_F(Spill, AFolderWithoutWritePermissionIsNamed) {
  fs::permissions(folder, static_cast<fs::perms>(0555));
  in_child([&] {
    give_up_root();
    EXPECT_THAT(open_error(folder), AllOf(HasSubstr(folder.string()), HasSubstr("read-only"),
                                          HasSubstr("make it writable")));
  });
}

TEST_F(Spill, AReadOnlyOrFullDriveIsFoundAtTheStart) {
  in_child([&] {
    mount_small_drive(folder / "locked", 1, MS_RDONLY);
    EXPECT_THAT(open_error(folder / "locked"), HasSubstr("Read-only file system"));
    mount_small_drive(folder / "small", 1);
    std::ofstream(folder / "small/filler") << std::string(kMiB, 'x');
    EXPECT_THAT(open_error(folder / "small"),
                AllOf(HasSubstr("small' is full"), HasSubstr("free some space")));
  });
}

TEST_F(Spill, MoreThanTheDiskHoldsIsRefusedWithoutTryingToFillIt) {
  in_child([&] {
    const auto space = open_space({folder});
    refuse_call(SYS_fallocate, EIO);  // An attempt would show in the message.
    for (const uint64_t slots : {uint64_t{1} << 40, ~uint64_t{0}}) {
      EXPECT_THAT(error_of(space->reserve(slots)),
                  AllOf(HasSubstr("RESOURCE_EXHAUSTED"), HasSubstr(folder.string() + "' has "),
                        HasSubstr("free some space")));
    }
    EXPECT_EQ(stat_of(*space).st_size, 0);
  });
}

TEST_F(Spill, WhatAFullFolderCannotTakeGoesToTheOthers) {
  in_child([&] {
    mount_small_drive(folder / "a", 3);
    mount_small_drive(folder / "b", 12);
    std::unique_ptr<SpillSpace> space;
    EXPECT_THAT(notices_of([&] { space = open_space({folder / "a", folder / "b", folder / "b"}); }),
                HasSubstr("a' is in RAM"));
    // Each drive keeps a little free, so they hold 2 and 11 slots.
    EXPECT_THAT(error_of(space->reserve(14)), HasSubstr("too full"));
    EXPECT_EQ(allocated_bytes(*space, 0) + allocated_bytes(*space, 1), 0);
    must(space->reserve(13));
    EXPECT_EQ(allocated_bytes(*space, 0), 2 * kMiB);
    EXPECT_EQ(allocated_bytes(*space, 1) + allocated_bytes(*space, 2), 11 * kMiB);
  });
}

TEST_F(Spill, AQuotaMovesGrowthElsewhereAndAFailureGivesSpaceBack) {
  in_child([&] {
    const auto space = open_space({folder, folder});
    refuse_call(SYS_fallocate, EDQUOT, {0, static_cast<uint32_t>(space->files()[1].fd)});
    must(space->reserve(4));
    EXPECT_EQ(stat_of(*space, 0).st_size, 4 * kMiB);

    // The first file can grow to 5 MiB, and has done so by the time that the second refuses.
    set_limit(RLIMIT_FSIZE, 5 * kMiB);
    EXPECT_THAT(error_of(space->reserve(10)), HasSubstr("quota"));
    EXPECT_EQ(space->reserved_slots(), 4);
    EXPECT_LT(allocated_bytes(*space, 0), 5 * kMiB);
  });
}

TEST_F(Spill, AFileSizeLimitGivesAnErrorAndNoSignal) {
  in_child([&] {
    set_limit(RLIMIT_FSIZE, 2 * kMiB);
    const auto space = open_space({folder});
    EXPECT_EQ(error_of(space->reserve(2)), "OK");
    EXPECT_THAT(error_of(space->reserve(3)), AllOf(HasSubstr("2 MiB"), HasSubstr("ulimit -f")));
    set_limit(RLIMIT_FSIZE, 100);
    EXPECT_THAT(open_error(folder), HasSubstr("ulimit -f"));
  });
}

TEST_F(Spill, WorksWithoutNamelessFilesOrFallocate) {
  in_child([&] {
    refuse_call(SYS_openat, EOPNOTSUPP, {2, O_TMPFILE, O_TMPFILE});
    refuse_call(SYS_fallocate, EOPNOTSUPP);
    const auto space = open_space({folder});
    must(space->reserve(3));
    EXPECT_EQ(stat_of(*space).st_size, 3 * kMiB);
    EXPECT_EQ(fcntl(space->files()[0].fd, F_GETFD), FD_CLOEXEC);
    EXPECT_TRUE(fs::is_empty(folder));
  });
}

// As on NFS or on a Windows drive of WSL, where a file that is open keeps a name.
TEST_F(Spill, TheNextRunRemovesAFileThatACrashLeft) {
  const auto count_files = [&] {
    return std::ranges::count_if(fs::recursive_directory_iterator(folder),
                                 [](const auto& entry) { return entry.is_regular_file(); });
  };
  in_child([&] {
    refuse_call(SYS_openat, EOPNOTSUPP, {2, O_TMPFILE, O_TMPFILE});
    in_child([&] {
      refuse_call(SYS_unlink, EBUSY);
      const auto crashing = open_space({folder});
      must(crashing->reserve(1));
      _exit(0);
    });
    const auto left = count_files();
    EXPECT_GT(left, 0);
    open_space({folder});
    EXPECT_EQ(count_files(), left - 1);
  });
}

TEST_F(Spill, AnOverlayOnTmpfsCountsAsRam) {
  in_child([&] {
    mount_small_drive(folder, 1);
    for (const char* name : {"lower", "upper", "work", "merged"})
      fs::create_directory(folder / name);
    fs::current_path(folder);
    need(mount("none", "merged", "overlay", 0, "lowerdir=lower,upperdir=upper,workdir=work") == 0,
         "mount an overlay");
    EXPECT_TRUE(is_in_ram(folder / "merged"));
  });
}

TEST_F(Spill, ADirectWriteThatFailsAfterTheOpenMeansBufferedIo) {
  if (folder_is(TMPFS_MAGIC)) GTEST_SKIP() << "the build folder is in RAM";
  in_child([&] {
    // A filter cannot see a file's flags, but only the direct test writes at this offset.
    refuse_call(SYS_pwrite64, EINVAL, {3, kAlignment});
    std::unique_ptr<SpillSpace> space;
    EXPECT_THAT(notices_of([&] { space = open_space({folder}); }), HasSubstr("using buffered I/O"));
    EXPECT_FALSE(space->files()[0].direct);
    EXPECT_EQ(fcntl(space->files()[0].fd, F_GETFL) & O_DIRECT, 0);
  });
}

TEST_F(Spill, TheDefaultFolderIsTmpdirUnlessThatIsInRam) {
  if (folder_is(TMPFS_MAGIC)) GTEST_SKIP() << "the build folder is in RAM";
  in_child([&] {
    setenv("TMPDIR", folder.c_str(), 1);
    EXPECT_EQ(open_space({})->folder(0), folder);
    struct statfs info{};
    need(statfs("/var/tmp", &info) == 0 && info.f_type != TMPFS_MAGIC &&
             access("/var/tmp", W_OK) == 0,
         "find /var/tmp on a drive");
    mount_small_drive(folder, 1);
    EXPECT_EQ(default_spill_folder(), "/var/tmp");
  });
}

TEST(Stripes, FilesGrowWithTheirWeightsAsFarAsTheyHaveRoom) {
  const Stripes stripes({3, 1});
  EXPECT_THAT(stripes.plan(40, {{{99, 0}, {99, 1}}, {99, 99}}), Optional(ElementsAre(30, 10)));
  EXPECT_THAT(stripes.plan(40, {{{5, 0}, {99, 1}}, {99, 99}}), Optional(ElementsAre(5, 35)));
  EXPECT_THAT(stripes.plan(40, {{{99, 0}, {99, 1}}, {99, 2}}), Optional(ElementsAre(38, 2)));
  EXPECT_EQ(stripes.plan(40, {{{99, 0}, {99, 0}}, {39}}), std::nullopt);
}

TEST(Stripes, EvenAShortRunOfSlotsFollowsTheWeights) {
  Stripes stripes({3, 1});
  stripes.adopt({30, 10});
  for (int run = 0; run < 10; ++run) {
    std::vector<int> taken(2);
    for (int i = 0; i < 4; ++i) ++taken[stripes.take().file];
    EXPECT_THAT(taken, ElementsAre(3, 1));
  }
  stripes.give_back({1, 7});
  const Slot last = stripes.take();
  EXPECT_EQ(last.file, 1);
  EXPECT_EQ(last.index, 7);
}

}  // namespace
}  // namespace spillway::io
