// Training on machines that give a process less than this one does.

#include <sys/syscall.h>

#include "tests/engine/checkpoint/checkpoint_fixture.h"
#include "tests/io/sandbox.h"

namespace spillway::testing {
namespace {

class PlatformTest : public CheckpointTest {
 protected:
  // The scratch folder may lie within one that only root can enter.
  void become_ordinary_user() {
    std::filesystem::permissions(dir.path(), std::filesystem::perms::all);
    std::filesystem::current_path(dir.path());
    give_up_root();
    here.spill_dirs = {"."};
  }
  std::vector<float> masters_after_training() const {
    SmallRun run(here, kElements);
    run.train(3);
    EXPECT_GT(run.engine.stats().disk_read_bytes, 0);
    return run.masters();
  }

  Config here = config;
};

TEST_F(PlatformTest, AnOrdinaryUserWith64KiBOfLockedMemoryGetsTheSameBits) {
  const std::vector<float> expected = masters_after_training();
  for (const bool refused : {false, true}) {
    in_child([&] {
      set_limit(RLIMIT_MEMLOCK, 64 << 10);
      become_ordinary_user();
      if (refused) refuse_call(SYS_io_uring_setup, EPERM);
      const std::string notices =
          notices_of([&] { EXPECT_TRUE(masters_after_training() == expected); });
      const Stats stats = must(Engine::create(here)).stats();
      EXPECT_LE(stats.pinned_bytes, 64 << 10);
      if (!refused) return;
      EXPECT_EQ(stats.io_backend, "threads");
      EXPECT_EQ(std::ranges::count(notices, '\n'), 1) << notices;
    });
  }
}

TEST_F(PlatformTest, WithNoThreadToBeHadAStepIsRefusedAndChangesNothing) {
  in_child([&] {
    become_ordinary_user();
    here.host_budget = Bytes::mib(4);
    SmallRun run(here, kElements);
    const std::vector<float> before = run.masters();
    run.accumulate();
    set_limit(RLIMIT_NPROC, 0);
    EXPECT_THAT(error_of(run.engine.step(run.parameters, {})), ::testing::HasSubstr("ulimit -u"));
    EXPECT_TRUE(run.masters() == before);
    const std::function<absl::Status()> step = [] { return absl::OkStatus(); };
    EXPECT_THAT(error_of(run.engine.plan({&step, 1})), ::testing::HasSubstr("ulimit -u"));
    EXPECT_THAT(error_of(Engine::create(here)), ::testing::HasSubstr("ulimit -u"));
  });
}

}  // namespace
}  // namespace spillway::testing
