// A checkpoint gives back just what was saved, or says why not and changes nothing.

#include "checkpoint/durable.h"
#include "spillway/safetensors.h"
#include "tests/engine/checkpoint/checkpoint_fixture.h"

namespace spillway::testing {
namespace {

namespace fs = std::filesystem;
using checkpoint::names_in;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using enum StateFormat;

void put_file(const fs::path& path, const std::string& text) {
  std::ofstream(path, std::ios::binary) << text;
}

void flip_last_byte(const fs::path& path) {
  std::string text = file_text(path);
  text.back() ^= 1;
  put_file(path, text);
}

TEST_F(CheckpointTest, ResumesBitIdenticallyUnderOtherBudgetsChunksAndBackEnds) {
  for (const StateFormat state : {kExact, kCompact}) {
    SmallRun first(config_of(state), kElements);
    first.options.amsgrad = true;
    first.train(3);
    must(first.save(path));
    EXPECT_GT(first.engine.stats().disk_read_bytes, 0);
    first.train(3);

    Config threads = config_of(state, Bytes::mib(2));
    threads.io_backend = IoBackend::kThreads;
    threads.chunk_size = Bytes::kib(64);
    for (const Config& other : {config_of(state, Bytes::kib(60)), threads}) {
      Engine engine = must(Engine::create(other));
      must(engine.add_parameter({"shifts the seeds", DType::kFloat32, 1}));
      SmallRun second(std::move(engine), kElements);
      second.train(1);
      second.options.amsgrad = true;
      must(second.load(path));
      second.train(3);
      EXPECT_EQ(second.masters(), first.masters());
    }
  }
}

TEST_F(CheckpointTest, GoingBackToTheStartForgetsMastersMomentsAndMaxima) {
  SmallRun run(config, kElements);
  run.options.amsgrad = true;
  must(run.save(path));
  run.train(2);
  const std::vector<float> expected = run.masters();
  run.train(2);
  must(write_all(run.engine, run.frozen, random_bytes(kElements, 2)));
  must(run.load(path));
  run.train(2);
  EXPECT_EQ(run.masters(), expected);
  EXPECT_EQ(must(read_all(run.engine, run.frozen, kElements)), random_bytes(kElements, 1));
}

TEST_F(CheckpointTest, LoadsInTheOtherStateFormat) {
  for (const auto& [from, to] : {std::pair(kExact, kCompact), std::pair(kCompact, kExact)}) {
    SmallRun first(config_of(from), kElements);
    first.train(8);
    must(first.save(path));
    SmallRun second(config_of(to), kElements);
    must(second.load(path));
    // A 24-bit master of a weight below 2 is off by less than 2^-15.
    EXPECT_THAT(second.masters(),
                Pointwise(FloatNear(to == kExact ? 0 : 0x1p-15), first.masters()));
    first.train(1);
    second.train(1);
    // Without its moments, the step would differ by about half of the learning rate.
    EXPECT_THAT(second.masters(), Pointwise(FloatNear(first.options.lr / 10), first.masters()));
  }
}

TEST_F(CheckpointTest, VersionOneStillLoads) {
  for (const auto& [name, state] : {std::pair("exact", kExact), std::pair("compact", kCompact)}) {
    SmallRun expected(config_of(state), 40), loaded(config_of(state), 40);
    expected.options.amsgrad = loaded.options.amsgrad = true;
    expected.train(3);
    must(loaded.load(fs::path(SPILLWAY_VERSION_1_DIR) / name));
    EXPECT_EQ(loaded.step, 3);
    expected.train(1);
    loaded.train(1);
    EXPECT_EQ(loaded.masters(), expected.masters());
  }
}

TEST_F(CheckpointTest, DamageAnywhereIsNamedAndChangesNothing) {
  SmallRun run(config, 700);
  run.train(1);
  must(run.save(path));
  run.train(1);
  const std::vector<float> before = run.masters();
  std::mt19937 random(1);
  for (const std::string& name : names_in(path)) {
    const std::string whole = file_text(path / name);
    std::vector<std::string> damaged = {whole.substr(0, whole.size() - 1), whole + ' ', ""};
    for (size_t i = 0; i < 24; ++i) {
      // Half of them fall into the header.
      const size_t at = random() % (i % 2 == 0 ? whole.size() : std::min<size_t>(whole.size(), 90));
      char& byte = damaged.emplace_back(whole)[at];
      byte = static_cast<char>(byte ^ (1 << random() % 8));
    }
    for (const std::string& text : damaged) {
      put_file(path / name, text);
      EXPECT_THAT(error_of(run.load(path)), AllOf(HasSubstr(path.string()), HasSubstr(name)));
    }
    fs::remove(path / name);
    EXPECT_THAT(error_of(run.load(path)), HasSubstr(name));
    put_file(path / name, whole);
  }
  EXPECT_EQ(run.masters(), before);
  flip_last_byte(path / "optimizer.states.safetensors");
  EXPECT_THAT(error_of(run.load(path)), AllOf(HasSubstr("DATA_LOSS"), HasSubstr("'w2/v' fails")));
}

TEST_F(CheckpointTest, ANewerVersionIsNeitherLoadedNorReplaced) {
  SmallRun run(config, 40);
  must(run.save(path));
  std::string text = file_text(path / "manifest.json");
  put_file(path / "manifest.json", text.replace(text.find("\"version\": 1") + 11, 1, "2"));
  EXPECT_THAT(error_of(run.load(path)), AllOf(HasSubstr("version 2"), HasSubstr("upgrade")));
  EXPECT_THAT(error_of(run.save(path)), HasSubstr("version 2"));
}

TEST_F(CheckpointTest, EveryMismatchIsListedAndChangesNothing) {
  SmallRun run(config, 40);
  must(run.save(path));
  run.train(1);
  const std::vector<float> before = run.masters();
  std::vector<CheckpointPart> parts = run.parts();
  parts[1].states[1].name = "other";
  EXPECT_THAT(error_of(load_checkpoint(path, parts)),
              AllOf(HasSubstr("the state other is not in"), HasSubstr("w1/m is only in")));
  parts[0].tensors[1].shape = {{5, 8}};
  parts[0].tensors[2].name = "renamed";
  EXPECT_THAT(error_of(load_checkpoint(path, parts)),
              AllOf(HasSubstr("w0 is BF16 [40] in the checkpoint and BF16 [5, 8] here"),
                    HasSubstr("renamed is not in"), HasSubstr("w1 is only in")));
  parts[0].name = "teacher";
  EXPECT_THAT(error_of(load_checkpoint(path, parts)),
              HasSubstr("no part 'teacher', only [model, optimizer]"));
  {
    const Lease lease = must(run.engine.lease(run.parameters[2].weights));
    EXPECT_THAT(error_of(run.load(path)), HasSubstr("is leased"));
  }
  EXPECT_THAT(error_of(run.load(folder / "absent")), HasSubstr("does not exist"));
  EXPECT_THAT(error_of(run.load(folder)), HasSubstr("not a checkpoint"));
  EXPECT_EQ(run.masters(), before);
}

TEST_F(CheckpointTest, WhatCannotBeSavedIsRefusedAndLeavesNoFile) {
  SmallRun run(config, 40);
  const auto error_with = [&](const std::function<void(CheckpointPart&)>& change) {
    std::vector<CheckpointPart> parts = run.parts();
    change(parts[0]);
    return error_of(save_checkpoint(path, parts));
  };
  EXPECT_THAT(error_with([](auto& part) { part.name = "../x"; }), HasSubstr("letters, digits"));
  EXPECT_THAT(error_with([](auto& part) { part.name = "optimizer"; }), HasSubstr("two parts"));
  EXPECT_THAT(error_with([](auto& part) { part.engine = nullptr; }), HasSubstr("no engine"));
  EXPECT_THAT(error_with([](auto& part) { part.tensors[1].name = "w1"; }), HasSubstr("twice"));
  EXPECT_THAT(error_with([](auto& part) { part.tensors[1].name = "\xff"; }), HasSubstr("UTF-8"));
  EXPECT_THAT(error_with([](auto& part) { part.tensors[1].shape = {{41}}; }), HasSubstr("beyond"));
  EXPECT_THAT(error_with([](auto& part) { part.tensors[1].dtype = "I16"; }), HasSubstr("BF16"));
  EXPECT_THAT(names_in(folder), ElementsAre());

  must(run.save(path.string() + "/"));
  put_file(path / "notes.txt", "mine");
  EXPECT_THAT(error_of(run.save(path)), HasSubstr("'notes.txt', which is no part"));
  EXPECT_THAT(error_of(run.save(path / "notes.txt")), HasSubstr("it is a file"));
  EXPECT_EQ(file_text(path / "notes.txt"), "mine");
  EXPECT_THAT(error_of(run.save("/proc")), HasSubstr("it is a mount point"));
}

TEST_F(CheckpointTest, ASaveClearsUpAfterTheDeadAndLeavesTheLivingAlone) {
  const auto living = must(checkpoint::Staging::create(folder));
  std::vector<std::string> expected = names_in(folder);
  for (const char* dead : {".spillway-partial-1", ".spillway-partial-2"}) {
    fs::create_directory(folder / dead);
    put_file(folder / dead / "half", "");
  }
  put_file(folder / ".spillway-partial-2.lock", "");
  put_file(folder / ".spillway-partial-3.lock", "");
  must(SmallRun(config, 40).save(path));
  expected.push_back(path.filename());
  EXPECT_EQ(names_in(folder), expected);
}

TEST_F(CheckpointTest, AFailureHalfWayThroughALoadStopsTheEngine) {
  SmallRun run(config, 40);
  std::vector<CheckpointPart> parts = run.parts();
  const auto copy = [](Access access, uint64_t /*offset*/, std::span<std::byte> /*bytes*/) {
    return access == Access::kRead ? absl::OkStatus() : absl::InternalError("it broke");
  };
  parts[0].tensors.push_back({.name = "own", .shape = {{4}}, .copy = copy});
  must(save_checkpoint(path, parts));
  EXPECT_THAT(error_of(load_checkpoint(path, parts)), HasSubstr("own: it broke"));
  EXPECT_THAT(error_of(run.engine.lease(run.frozen)), HasSubstr("only partly loaded"));
}

TEST_F(CheckpointTest, ASpillDriveThatLiesFailsTheSaveAndTheOldOneStays) {
  const auto faults = std::make_shared<Faults>();
  SmallRun run(faulty_engine(config, faults), kElements);
  must(run.save(path));
  run.train(1);
  must(run.engine.synchronize());
  faults->corrupt_read_rate = 1;
  EXPECT_THAT(error_of(run.save(path)),
              AllOf(HasSubstr("checksum"), HasSubstr(dir.path().string())));
  faults->corrupt_read_rate = 0;
  must(run.load(path));
  EXPECT_EQ(run.step, 0);
}

TEST_F(CheckpointTest, FrozenWeightsAreSharedOnlyWhileTheyAreTheSameAndIntact) {
  SmallRun run(config, kElements);
  const auto frozen_of = [&](const char* name) {
    return folder / name / "model.frozen.safetensors";
  };
  must(run.save(folder / "a"));
  run.train(1);
  must(run.save(folder / "b"));
  EXPECT_TRUE(fs::equivalent(frozen_of("a"), frozen_of("b")));
  fs::remove_all(folder / "a");
  must(run.load(folder / "b"));

  flip_last_byte(frozen_of("b"));
  must(run.save(folder / "c"));
  must(write_all(run.engine, run.frozen, random_bytes(kElements, 2)));
  must(run.save(folder / "d"));
  for (const auto& [name, seed] : {std::pair("c", 1), std::pair("d", 2)}) {
    must(run.load(folder / name));
    EXPECT_EQ(must(read_all(run.engine, run.frozen, kElements)), random_bytes(kElements, seed));
  }
}

TEST_F(CheckpointTest, TheNewestWholeOneIsFoundAndTheLastAreKept) {
  EXPECT_EQ(newest_checkpoint(folder), std::nullopt);
  SmallRun run(config, 40);
  for (const char* name : {"step-8", "step-9", "step-10", "step-11", "step-12"}) {
    must(run.save(folder / name));
  }
  fs::create_directory_symlink("step-8", folder / "best");
  put_file(folder / "step-9/notes.txt", "mine");
  EXPECT_EQ(newest_checkpoint(folder), folder / "step-12");
  fs::remove(folder / "step-12/model.safetensors");
  flip_last_byte(folder / "step-11/model.safetensors");
  EXPECT_EQ(newest_checkpoint(folder), folder / "step-10");

  EXPECT_THAT(error_of(keep_last_checkpoints(folder, 0)), HasSubstr("at least one"));
  must(keep_last_checkpoints(folder, 1));  // the two that are damaged do not count
  EXPECT_THAT(names_in(folder), ElementsAre("best", "step-10", "step-11", "step-12", "step-9"));
  EXPECT_THAT(names_in(folder / "step-9"), ElementsAre("notes.txt"));
}

TEST_F(CheckpointTest, AnExportIsShardedAndReplacesOlderWeights) {
  const ByteVector values = random_bytes((5 << 20) + 3, 1);
  const auto read = [&](uint64_t offset, std::span<std::byte> out) {
    std::memcpy(out.data(), &values[offset], out.size());
    return absl::OkStatus();
  };
  const std::vector<ExportedTensor> tensors = {{"large", "U8", {values.size()}, read},
                                               {"empty", "F32", {0, 2}, read},
                                               {"one", "I64", {}, read}};
  const auto expect_whole = [&](const fs::path& at) {
    const auto reader = must(SafetensorsReader::open(at));
    ASSERT_EQ(reader.tensors().size(), 3);
    for (const StoredTensor& stored : reader.tensors()) {
      ByteVector bytes(stored.bytes);
      must(reader.read(stored, DType::kByte, 0, std::as_writable_bytes(std::span(bytes))));
      EXPECT_TRUE(std::ranges::equal(bytes, std::span(values).first(bytes.size()))) << stored.name;
    }
  };
  must(save_safetensors(folder, tensors));
  put_file(folder / "config.json", "{}");
  must(save_safetensors(folder, tensors, Bytes::mib(1)));
  EXPECT_THAT(names_in(folder),
              ElementsAre("config.json", "model-00001-of-00002.safetensors",
                          "model-00002-of-00002.safetensors", "model.safetensors.index.json"));
  expect_whole(folder);
  must(save_safetensors(folder, tensors));
  EXPECT_THAT(names_in(folder), ElementsAre("config.json", "model.safetensors"));
  must(save_safetensors(folder / "own.safetensors", tensors, Bytes(1)));
  expect_whole(folder / "own.safetensors");
  EXPECT_THAT(error_of(save_safetensors(folder, std::vector{tensors[0], tensors[0]}, Bytes(1))),
              HasSubstr("'large' is taken"));
}

}  // namespace
}  // namespace spillway::testing
