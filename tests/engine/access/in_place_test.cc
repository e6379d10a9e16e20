// Tensors whose values stay in source files.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstring>

#include "io/unique_fd.h"
#include "spillway/source_file.h"
#include "tests/engine/fixture.h"
#include "tests/support/safetensors_file.h"

namespace spillway::testing {
namespace {

using ::testing::HasSubstr;

class InPlaceTest : public ::testing::Test {
 protected:
  static constexpr size_t kFileBytes = 3'000'001;

  InPlaceTest() {
    write_file(path, bytes_of(contents));
    file = must(SourceFile::open(path));
  }

  Engine make_engine(IoBackend backend = IoBackend::kAuto, Bytes chunk = Bytes::kib(16)) const {
    Config config = config_in(dir, Bytes(24 * chunk.count()));
    config.chunk_size = chunk;
    config.io_backend = backend;
    config.thresholds.min_spill_size = Bytes(0);
    return faulty_engine(config, faults);
  }
  TensorId add_part(Store& store, size_t first, size_t bytes) const {
    const TensorId id = must(store.add({"part", DType::kByte, bytes}));
    EXPECT_TRUE(must(store.back_with_files(id, std::array{FileRange{file, first, bytes}})));
    return id;
  }
  ByteVector part(size_t first, size_t bytes) const {
    return {contents.data() + first, contents.data() + first + bytes};
  }

  const ScratchDir dir;
  const std::filesystem::path path = dir.path() / "source";
  const ByteVector contents = random_bytes(kFileBytes, 1);
  const std::shared_ptr<Faults> faults = std::make_shared<Faults>();
  std::shared_ptr<const SourceFile> file;
};

TEST_F(InPlaceTest, AnyRangesReadBackWithNoWriteAndNoSpillSpace) {
  std::mt19937_64 random(0);
  for (const IoBackend backend : {IoBackend::kAuto, IoBackend::kThreads}) {
    for (const Bytes chunk : {Bytes::kib(16), Bytes::mib(1)}) {
      Engine engine = make_engine(backend, chunk);
      std::vector<std::pair<TensorId, ByteVector>> tensors;
      for (int i = 0; i < 30; ++i) {
        std::vector<FileRange> ranges;
        ByteVector expected;
        for (uint64_t count = 1 + random() % 3; count > 0; --count) {
          const size_t bytes = 1 + random() % (i % 2 == 0 ? 3000 : 2 * chunk.count());
          const size_t first = i % 5 == 0 ? kFileBytes - bytes : random() % (kFileBytes - bytes);
          ranges.push_back({file, first, bytes});
          std::ranges::copy(part(first, bytes), std::back_inserter(expected));
        }
        const TensorId id = must(engine.add({"joined", DType::kByte, expected.size()}));
        ASSERT_TRUE(must(engine.back_with_files(id, ranges)));
        tensors.emplace_back(id, expected);
        const auto& [earlier, its_bytes] = tensors[random() % tensors.size()];
        EXPECT_TRUE(must(read_all(engine, earlier, its_bytes.size())) == its_bytes);
        if (i % 4 == 0) engine.remove(add_part(engine, 7, 500));
      }
      for (const auto& [id, expected] : tensors) {
        EXPECT_TRUE(copy_of(must(engine.lease(id))) == expected);
      }
      EXPECT_EQ(engine.stats().disk_written_bytes, 0);
      EXPECT_EQ(engine.stats().disk.peak_bytes, 0);
    }
  }
}

TEST_F(InPlaceTest, AWriteMovesOnlyItsOwnTensorOrIsRefusedForLackOfRoom) {
  Engine engine = make_engine();
  const TensorId small = add_part(engine, 3, 100);
  const TensorId beside = add_part(engine, 900, 100);
  const TensorId large = add_part(engine, 5, 2'000'000);
  must(engine.set_budgets({.disk = Bytes::mib(1)}));
  const ByteVector fresh = random_bytes(100, 2);
  EXPECT_THAT(error_of(write_all(engine, large, fresh)), HasSubstr("disk_budget"));
  must(write_all(engine, small, fresh));
  const TensorId later = add_part(engine, 77, 100);
  EXPECT_TRUE(must(read_all(engine, large, 2'000'000)) == part(5, 2'000'000));
  EXPECT_EQ(must(read_all(engine, small, 100)), fresh);
  EXPECT_EQ(must(read_all(engine, beside, 100)), part(900, 100));
  EXPECT_EQ(must(read_all(engine, later, 100)), part(77, 100));
  ByteVector whole(kFileBytes);
  must(file->read(0, std::as_writable_bytes(std::span(whole))));
  EXPECT_TRUE(whole == contents);
}

TEST_F(InPlaceTest, ItIsLeftAloneWhereItsValuesCouldNotSimplyBeReplaced) {
  Engine engine = make_engine();
  const TensorId id = must(engine.add({"weights", DType::kFloat32, 100}));
  const auto back = [&](TensorId tensor, uint64_t offset_bytes, uint64_t elements) {
    const FileRange range{file, offset_bytes, elements, DType::kFloat16};
    return engine.back_with_files(tensor, {&range, 1});
  };
  EXPECT_THAT(error_of(back(id, 0, 99).status()), HasSubstr("weights has 400 bytes"));
  EXPECT_THAT(error_of(back(id, kFileBytes - 199, 100).status()), HasSubstr(path.string()));
  EXPECT_FALSE(must(back(must(engine.add_gradient(id, 100)), 0, 100)));
  const Lease lease = must(engine.lease(id));
  EXPECT_FALSE(must(back(id, 0, 100)));
  EXPECT_EQ(copy_of(lease), ByteVector(400));
}

// Nothing but the checksum shows this change. The kernel tells nobody of writes through a mapping,
// and the new name explains the new time.
TEST_F(InPlaceTest, TheFirstReadGivesAChecksumForLaterOnes) {
  Engine engine = make_engine();
  const TensorId id = add_part(engine, 0, kFileBytes);
  must(read_all(engine, id, kFileBytes));
  struct stat before{};
  ASSERT_EQ(stat(path.c_str(), &before), 0);
  const io::UniqueFd fd(open(path.c_str(), O_RDWR | O_CLOEXEC));
  void* const mapped = mmap(nullptr, kFileBytes, PROT_WRITE, MAP_SHARED, fd.get(), 0);
  ASSERT_NE(mapped, MAP_FAILED);
  std::memcpy(mapped, random_bytes(kFileBytes, 3).data(), kFileBytes);
  munmap(mapped, kFileBytes);
  const std::array<timespec, 2> times = {before.st_atim, before.st_mtim};
  ASSERT_EQ(futimens(fd.get(), times.data()), 0);
  std::filesystem::rename(path, dir.path() / "renamed");
  const absl::Status status = read_all(engine, id, kFileBytes).status();
  EXPECT_TRUE(absl::IsDataLoss(status));
  EXPECT_THAT(error_of(status), HasSubstr(path.string() + ": a block differs"));
}

TEST_F(InPlaceTest, AReadThatFailsNamesTheFileAndMayBeRepeated) {
  Engine engine = make_engine();
  const TensorId id = add_part(engine, 1, 100'000);
  faults->read_error_rate = 1;
  EXPECT_THAT(error_of(engine.lease(id).status()), HasSubstr("cannot read " + path.string()));
  faults->read_error_rate = 0;
  // Reads of its other chunks may still be failing.
  EXPECT_TRUE(eventually([&] { return engine.lease(id).ok(); }));
  EXPECT_TRUE(copy_of(must(engine.lease(id))) == part(1, 100'000));
}

TEST_F(InPlaceTest, AFileIsClosedOnceNothingNeedsIt) {
  Engine engine = make_engine();
  const TensorId id = add_part(engine, 1, 100'000);
  must(read_all(engine, id, 100'000));
  const std::weak_ptr<const SourceFile> watched = std::exchange(file, nullptr);
  EXPECT_FALSE(watched.expired());
  must(write_all(engine, id, ByteVector(100'000)));
  EXPECT_TRUE(eventually([&] { return watched.expired(); }));
}

}  // namespace
}  // namespace spillway::testing
