// A save that does not wait has the values of its moment, whatever the run does next.

#include <sys/resource.h>

#include <csignal>

#include "checkpoint/durable.h"
#include "tests/engine/checkpoint/checkpoint_fixture.h"
#include "tests/support/file_calls.h"

namespace spillway::testing {
namespace {

class BackgroundSaveTest : public CheckpointTest {
 protected:
  PendingSave begin_save(SmallRun& run) const {
    return must(save_checkpoint_async(path, run.parts()));
  }

  // The save's buffer then needs no write to find room, even beside an update.
  Config with_free_room() const {
    Config own = config_of(StateFormat::kExact, Bytes::kib(400));
    own.thresholds.host = {0.5, 0.6};
    own.threads = 1;
    return own;
  }

  void step_on_held_drive(SmallRun& run) const {
    must(run.engine.synchronize());
    EXPECT_TRUE(eventually([&] { return run.engine.stats().host.used_bytes <= 240 << 10; }));
    faults->hold = true;
    must(run.engine.step(run.parameters, run.options));
  }

  void expect_checkpoint_of_step(int step) const {
    SmallRun loaded(config, kElements);
    SmallRun undisturbed(config, kElements);
    must(loaded.load(path));
    EXPECT_EQ(loaded.step, step);
    undisturbed.train(step);
    for (SmallRun* each : {&loaded, &undisturbed}) each->train(1);
    EXPECT_TRUE(loaded.masters() == undisturbed.masters());
    EXPECT_EQ(must(read_all(loaded.engine, loaded.frozen, kElements)), random_bytes(kElements, 1));
  }

  const std::shared_ptr<Faults> faults = std::make_shared<Faults>();
};

TEST_F(BackgroundSaveTest, ItWaitsNeitherForTheUpdateNorForTheDrive) {
  for (const int length : {1, 4}) {
    Config own = with_free_room();
    own.log_length = length;
    SmallRun run(faulty_engine(own, faults), kElements);
    run.train(6);
    run.accumulate();
    step_on_held_drive(run);
    const PendingSave saving = begin_save(run);
    EXPECT_FALSE(saving.done());
    faults->hold = false;
    run.train(5);
    must(write_all(run.engine, run.frozen, random_bytes(kElements, 9)));
    must(saving.wait());
    EXPECT_TRUE(saving.done());
    EXPECT_LE(run.engine.stats().host.peak_bytes, own.host_budget->count());
    expect_checkpoint_of_step(7);
  }
}

TEST_F(BackgroundSaveTest, TheLogMayGrowWhileItsUpdateIsStillUnderWay) {
  Config own = with_free_room();
  own.log_length = 6;
  own.disk_budget = Bytes::kib(1500);
  SmallRun run(faulty_engine(own, faults), kElements);
  run.train(6);
  run.accumulate();
  step_on_held_drive(run);
  const uint64_t length = run.engine.stats().log_length;
  ASSERT_GT(length, 1);
  must(run.engine.set_budgets({.disk = Bytes::mib(16)}));
  const PendingSave saving = begin_save(run);
  std::jthread next([&] { must(run.engine.step(run.parameters, run.options)); });
  EXPECT_TRUE(eventually([&] { return run.engine.stats().log_length > length; }));
  faults->hold = false;
  must(saving.wait());
  expect_checkpoint_of_step(7);
}

TEST_F(BackgroundSaveTest, PruningNeverTakesTheCheckpointThatItReplaces) {
  SmallRun run(config, kElements);
  must(run.save(path));
  must(run.save(folder / "newer"));
  run.train(2);
  const PendingSave saving = begin_save(run);
  must(keep_last_checkpoints(folder, 1));
  must(saving.wait());
  EXPECT_THAT(checkpoint::names_in(folder), ::testing::ElementsAre("last"));
  expect_checkpoint_of_step(2);
}

TEST_F(BackgroundSaveTest, ItsBufferDoesNotKeepTheBudgetFromBeingLowered) {
  Config own = config_of(StateFormat::kExact, Bytes::mib(32));
  own.chunk_size = Bytes::kib(8);
  SmallRun run(own, kElements);
  run.train(2);
  const PendingSave saving = begin_save(run);
  (void)must(run.engine.lease(run.frozen));
  must(run.engine.set_budgets({.host = Bytes::kib(400)}));
  must(saving.wait());
  expect_checkpoint_of_step(2);
}

TEST_F(BackgroundSaveTest, WhatFitsInMemoryTwiceNeverSpills) {
  SmallRun run(config_of(StateFormat::kExact, Bytes::mib(4)), kElements);
  run.train(2);
  const PendingSave saving = begin_save(run);
  run.train(3);
  must(saving.wait());
  EXPECT_EQ(run.engine.stats().disk.peak_bytes, 0);
  expect_checkpoint_of_step(2);
}

TEST_F(BackgroundSaveTest, NeitherAnOpenLeaseNorACallbackShowsALaterWrite) {
  SmallRun run(config, kElements);
  std::string elsewhere = "now";
  std::vector<CheckpointPart> parts = run.parts();
  parts.push_back({.name = "elsewhere"});
  parts.back().tensors.push_back(
      {.name = "text",
       .shape = {{3}},
       .copy = [&](Access access, uint64_t /*offset*/, std::span<std::byte> bytes) {
         access == Access::kRead ? std::memcpy(bytes.data(), elsewhere.data(), 3)
                                 : std::memcpy(elsewhere.data(), bytes.data(), 3);
         return absl::OkStatus();
       }});
  {
    const Lease lease = must(run.engine.lease(run.frozen, Access::kWrite));
    const PendingSave saving = must(save_checkpoint_async(path, parts));
    std::ranges::fill(lease.bytes(), std::byte{});
    elsewhere = "new";
  }
  must(load_checkpoint(path, {&parts.back(), 1}));
  EXPECT_EQ(elsewhere, "now");
  expect_checkpoint_of_step(0);
}

TEST_F(BackgroundSaveTest, WithoutRoomForItsSnapshotItBlocks) {
  Config tight = config;
  tight.disk_budget = Bytes::kib(1100);
  SmallRun run(tight, kElements);
  run.train(3);
  EXPECT_TRUE(begin_save(run).done());
  expect_checkpoint_of_step(3);
}

TEST_F(BackgroundSaveTest, WhatItHoldsIsNoReasonToRefuseTheRun) {
  Config tight = config;
  tight.disk_budget = Bytes::kib(2200);
  tight.log_length = 1;
  SmallRun run(tight, kElements);
  const TensorId largest = add_random(run.engine, (256 - 14 * 4) << 10, 2);
  run.engine.remove(add_random(run.engine, 800'000, 3));
  run.train(1);
  begin_save(run);
  EXPECT_TRUE(run.engine.lease(largest).ok());
  run.train(1);
  begin_save(run);
  add_random(run.engine, 800'000, 3);
  expect_checkpoint_of_step(2);
}

TEST_F(BackgroundSaveTest, AnErrorReachesWaitOrElseTheNextCallOnce) {
  SmallRun run(config_of(StateFormat::kExact, Bytes::mib(4)), kElements);
  run.train(1);
  must(run.save(path));
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const auto fail_to_save = [&] {
    const rlimit small{1000, usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);  // the test's output may be a file
    PendingSave saving = begin_save(run);
    saving.finish();
    setrlimit(RLIMIT_FSIZE, &usual);
    std::signal(SIGXFSZ, handler);
    return saving;
  };
  run.train(1);
  EXPECT_THAT(error_of(fail_to_save().wait()), ::testing::HasSubstr("ulimit -f"));
  run.train(1);

  const PendingSave unseen = fail_to_save();
  run.accumulate();
  EXPECT_THAT(error_of(run.engine.step(run.parameters, run.options)),
              ::testing::AllOf(::testing::HasSubstr("an earlier save has failed"),
                               ::testing::HasSubstr("ulimit -f")));
  must(run.engine.step(run.parameters, run.options));
  EXPECT_FALSE(unseen.wait().ok());
  expect_checkpoint_of_step(1);

  fail_to_save();
  EXPECT_THAT(error_of(run.save(path)), ::testing::HasSubstr("has been saved: an earlier save"));
  expect_checkpoint_of_step(4);
  EXPECT_THAT(checkpoint::names_in(folder), ::testing::ElementsAre("last"));
}

TEST_F(BackgroundSaveTest, TheEndOfItsEngineFinishesIt) {
  PendingSave saving;
  {
    SmallRun run(config, kElements);
    run.train(3);
    saving = begin_save(run);
  }
  EXPECT_TRUE(saving.done());
  expect_checkpoint_of_step(3);
}

TEST_F(BackgroundSaveTest, SoDoesTheEndOfTheProcess) {
  GTEST_FLAG_SET(death_test_style, "fast");
  EXPECT_EXIT(
      {
        static auto* const run = new SmallRun(config, kElements);
        run->train(3);
        begin_save(*run);
        std::exit(0);
      },
      ::testing::ExitedWithCode(0), "");
  expect_checkpoint_of_step(3);
}

TEST_F(BackgroundSaveTest, AnErrorThatNobodyHasHadIsTheExitStatus) {
  GTEST_FLAG_SET(death_test_style, "fast");
  const auto fail_to_save_and_exit = [&] {
    static auto* const run = new SmallRun(config_of(StateFormat::kExact, Bytes::mib(4)), kElements);
    const rlimit small{1000, 1000};
    setrlimit(RLIMIT_FSIZE, &small);
    std::signal(SIGXFSZ, SIG_IGN);
    run->train(1);
    begin_save(*run);
    std::exit(0);
  };
  EXPECT_EXIT(fail_to_save_and_exit(), ::testing::ExitedWithCode(1), "a save has failed");
}

TEST_F(BackgroundSaveTest, NeitherItNorFilesThatArePutIntoItsFolderMeanwhileAreLost) {
  SmallRun run(config, kElements);
  // A save that blocks ends in the same way, and lets the file come at a known moment.
  const auto save_while_writing = [&](const std::filesystem::path& file) {
    run.train(1);
    FileCalls calls;
    calls.after_sync = [&](int /*fd*/) {
      if (!std::ranges::any_of(checkpoint::names_in(folder), checkpoint::is_staging)) return;
      std::filesystem::create_directories(file.parent_path());
      if (!std::filesystem::exists(file)) must(checkpoint::write_text_file(file, "kept"));
    };
    absl::Status saved = run.save(path);
    EXPECT_EQ(std::filesystem::file_size(file), 4);
    return saved;
  };
  must(save_while_writing(path / "tokenizer/words.txt"));
  expect_checkpoint_of_step(1);
  std::filesystem::remove_all(path / "tokenizer");

  // It cannot take the place of a checkpoint with other files, nor of a file with one of its names.
  for (const std::string& name : {std::string("words.txt"), checkpoint::names_in(path).back()}) {
    EXPECT_THAT(error_of(save_while_writing(path / name)), ::testing::HasSubstr("last-saved-1"));
    std::filesystem::remove_all(path);
    std::filesystem::rename(folder / "last-saved-1", path);
    expect_checkpoint_of_step(run.step);
    std::filesystem::remove_all(path);
  }
  EXPECT_THAT(checkpoint::names_in(folder), ::testing::IsEmpty());
}

}  // namespace
}  // namespace spillway::testing
