// A run whose spill drive stops taking writes is saved on another drive, and loses nothing.

#include "tests/engine/checkpoint/checkpoint_fixture.h"

namespace spillway::testing {
namespace {

class RescueTest : public CheckpointTest {
 protected:
  // The run is in the middle of its third update when the fault begins.
  SmallRun fail_in_update(const std::function<void()>& begin_fault,
                          std::chrono::milliseconds io_timeout = Config().io_timeout) {
    Config own = config;
    own.io_timeout = io_timeout;
    SmallRun run(faulty_engine(own, faults), kElements);
    run.train(2);
    run.accumulate();
    must(run.engine.synchronize());
    faults->hold = true;
    must(run.engine.step(run.parameters, run.options));
    begin_fault();
    return run;
  }

  void expect_nothing_lost(SmallRun& run) const {
    SmallRun undisturbed(config, kElements);
    SmallRun resumed(config, kElements);
    must(resumed.load(path));
    EXPECT_EQ(resumed.step, 3);
    undisturbed.train(5);
    for (SmallRun* each : {&run, &resumed}) {
      each->train(2);
      EXPECT_TRUE(each->masters() == undisturbed.masters());
    }
  }

  const std::shared_ptr<Faults> faults = std::make_shared<Faults>();
};

TEST_F(RescueTest, AfterFailedWritesTheUpdateIsFinishedAndTheRunGoesOn) {
  SmallRun run = fail_in_update([&] {
    faults->write_error_rate = 1;
    faults->hold = false;
  });
  EXPECT_THAT(error_of(run.engine.synchronize()),
              ::testing::AllOf(::testing::HasSubstr("the update of"),
                               ::testing::HasSubstr("cannot spill to " + dir.path().string()),
                               ::testing::HasSubstr("a checkpoint on another drive")));
  std::ofstream(dir.path() / "file") << "in the way";
  EXPECT_FALSE(run.save(dir.path() / "file" / "last").ok());
  must(run.save(path));
  expect_nothing_lost(run);
}

TEST_F(RescueTest, SoItIsIfNobodyHasSeenTheErrorYet) {
  SmallRun run = fail_in_update([&] {
    faults->write_error_rate = 1;
    faults->hold = false;
  });
  must(run.save(path));
  expect_nothing_lost(run);
}

TEST_F(RescueTest, AfterFailedReadsItWaitsForTheDriveToMend) {
  SmallRun run = fail_in_update([&] {
    faults->read_error_rate = 1;
    faults->hold = false;
  });
  EXPECT_THAT(error_of(run.save(path)), ::testing::HasSubstr("cannot read back from"));
  EXPECT_FALSE(std::filesystem::exists(path));
  faults->read_error_rate = 0;
  must(run.save(path));
  expect_nothing_lost(run);
}

TEST_F(RescueTest, AndSoItDoesAfterAStall) {
  SmallRun run = fail_in_update([] {}, std::chrono::seconds(2));
  EXPECT_THAT(error_of(run.engine.synchronize()), ::testing::HasSubstr("no answer"));
  faults->hold = false;
  absl::Status saved;
  while (absl::IsDeadlineExceeded(saved = run.save(path))) continue;
  must(saved);
  expect_nothing_lost(run);
}

}  // namespace
}  // namespace spillway::testing
