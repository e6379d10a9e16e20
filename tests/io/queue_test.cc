#include "io/queue.h"

#include <gmock/gmock.h>
#include <linux/magic.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

#include <algorithm>
#include <bit>
#include <map>
#include <random>
#include <thread>

#include "io/backends.h"
#include "io/transfer.h"
#include "io/unique_fd.h"
#include "tests/io/sandbox.h"
#include "tests/support/faulty_queue.h"
#include "tests/support/scratch.h"
#include "tests/support/status.h"

namespace spillway::io {
namespace {

using namespace spillway::testing;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

constexpr size_t kBlock = kAlignment;
constexpr int kDepth = 16;

// Aligned, zeroed, and backed by memory only where it is touched.
class Memory {
 public:
  explicit Memory(size_t size)
      : bytes(static_cast<std::byte*>(mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
              size) {}
  ~Memory() { munmap(bytes.data(), bytes.size()); }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  std::span<std::byte> blocks(size_t first, size_t count = 1) const {
    return bytes.subspan(first * kBlock, count * kBlock);
  }

  const std::span<std::byte> bytes;
};

std::string text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Returns a copy of what it wrote.
std::string fill(std::span<std::byte> bytes, uint64_t seed) {
  std::mt19937_64 random(seed);
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&bytes[at], &word, sizeof(word));
  }
  return text_of(bytes);
}

// Results by tag.
std::map<uint64_t, std::string> finish(Queue& queue, size_t count) {
  std::vector<Completion> completions;
  while (completions.size() < count) queue.reap(completions);
  std::map<uint64_t, std::string> results;
  for (const Completion& done : completions) results[done.tag] = error_of(done.status);
  EXPECT_THAT(completions, SizeIs(count));
  EXPECT_THAT(results, SizeIs(count));
  return results;
}

std::string run(Queue& queue, const Request& request) {
  queue.submit({&request, 1});
  return finish(queue, 1).at(request.tag);
}

void finish_well(Queue& queue, size_t count) {
  for (const auto& [tag, result] : finish(queue, count)) EXPECT_EQ(result, "OK") << "tag " << tag;
}

// Two empty files, and a third that is open only for reading.
class Files : public ::testing::Test {
 protected:
  void open_files(bool direct) {
    for (const int access : {O_RDWR, O_RDWR, O_RDONLY}) {
      const int flags = access | O_CREAT | (direct ? O_DIRECT : 0);
      fds.emplace_back(open(path(fds.size()).c_str(), flags, 0600));
      if (direct && !fds.back().valid()) GTEST_SKIP() << "the build folder has no O_DIRECT";
      options.files.push_back({fds.back().get(), direct});
    }
  }

  void require_io_uring() {
    if (const auto ring = make_uring_queue(options); !ring.ok()) GTEST_SKIP() << ring.status();
  }

  std::filesystem::path path(size_t file) const { return scratch.path() / std::to_string(file); }

  // Read without the code under test.
  std::string contents(size_t file) const {
    std::string text(std::filesystem::file_size(path(file)), '\0');
    std::ifstream(path(file)).read(text.data(), std::ssize(text));
    return text;
  }

  void expect_round_trip(Queue& queue, std::span<std::byte> buffer) {
    const std::string written = fill(buffer, ++round_trips);
    EXPECT_EQ(run(queue, {Op::kWrite, 1, kBlock, buffer}), "OK");
    EXPECT_TRUE(contents(1).substr(kBlock, written.size()) == written);
    std::ranges::fill(buffer, std::byte{0});
    EXPECT_EQ(run(queue, {Op::kRead, 1, kBlock, buffer}), "OK");
    EXPECT_TRUE(text_of(buffer) == written);
  }

  // Moves all of `memory` to or from the first file, in one batch of full depth.
  std::vector<Request> full_batch(Op op = Op::kWrite) const {
    const size_t bytes = memory.bytes.size() / kDepth;
    std::vector<Request> batch(kDepth);
    for (size_t i = 0; i < batch.size(); ++i) {
      batch[i] = {op, 0, i * bytes, memory.bytes.subspan(i * bytes, bytes), i};
    }
    return batch;
  }

  ScratchDir scratch;
  std::vector<UniqueFd> fds;
  QueueOptions options{.depth = kDepth};
  const Memory memory{256 * kBlock};
  uint64_t round_trips = 0;
};

// The parameters are the back end and how files are opened.
class QueueContract : public Files,
                      public ::testing::WithParamInterface<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    const auto& [backend, mode] = GetParam();
    open_files(mode == "direct");
    if (backend == "io_uring") require_io_uring();
    if (IsSkipped()) return;
    if (backend == "io_uring") options.backend = IoBackend::kIoUring;
    if (backend == "threads") options.backend = IoBackend::kThreads;
    queue = must(make_queue(options));
    if (backend == "faulty")
      queue = make_faulty_queue(std::move(queue), std::make_shared<Faults>());
  }

  std::unique_ptr<Queue> queue;
};

INSTANTIATE_TEST_SUITE_P(Every, QueueContract,
                         ::testing::Combine(::testing::Values("io_uring", "threads", "faulty"),
                                            ::testing::Values("direct", "buffered")),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param);
                         });

TEST_P(QueueContract, RandomTrafficMatchesAModelOfTheFiles) {
  const int seed = GTEST_FLAG_GET(random_seed);
  SCOPED_TRACE(::testing::Message() << "--gtest_random_seed=" << seed);
  std::mt19937_64 random(seed);
  queue->register_memory(memory.blocks(0, 128));

  // A lane has its own buffer and its own part of a file, and one request at a time.
  constexpr size_t kLaneBlocks = 16;
  std::vector<std::string> model(kDepth);
  std::vector<Completion> idle(kDepth);
  for (size_t lane = 0; lane < idle.size(); ++lane) idle[lane].tag = lane;
  for (int round = 0; round < 100; ++round) {
    std::vector<Request> batch;
    for (const auto& [lane, status] : std::exchange(idle, {})) {
      ASSERT_EQ(error_of(status), "OK");
      Request request{Op::kRead, lane % 2, lane * kLaneBlocks * kBlock,
                      memory.blocks(lane * kLaneBlocks, model[lane].size() / kBlock), lane};
      ASSERT_TRUE(text_of(request.buffer) == model[lane]) << "lane " << lane;
      std::memset(request.buffer.data(), 0, request.buffer.size());
      if (model[lane].empty() || random() % 2 == 0) {
        request.op = Op::kWrite;
        request.buffer = memory.blocks(lane * kLaneBlocks, 1 + random() % kLaneBlocks);
        model[lane] = fill(request.buffer, random());
      }
      batch.push_back(request);
    }
    queue->submit(batch);
    queue->reap(idle);
    ASSERT_FALSE(idle.empty());
  }
  finish_well(*queue, kDepth - idle.size());
  for (size_t lane = 0; lane < model.size(); ++lane) {
    EXPECT_TRUE(contents(lane % 2).substr(lane * kLaneBlocks * kBlock).starts_with(model[lane]));
  }
}

TEST_P(QueueContract, EachRequestOfABatchFailsOrSucceedsOnItsOwn) {
  ASSERT_EQ(run(*queue, {Op::kWrite, 0, 0, memory.blocks(0)}), "OK");
  queue->submit(std::vector<Request>{{Op::kRead, 0, 0, memory.blocks(0, 2), 0},
                                     {Op::kRead, 0, kBlock, memory.blocks(2), 1},
                                     {Op::kWrite, 2, 0, memory.blocks(3), 2},
                                     {Op::kWrite, 9, 0, memory.blocks(4), 3},
                                     {Op::kWrite, 1, 0, {}, 4},
                                     {Op::kWrite, 1, 0, memory.blocks(5), ~uint64_t{0}}});
  auto results = finish(*queue, 6);
  EXPECT_THAT(results[0], AllOf(HasSubstr("DATA_LOSS"), HasSubstr("ended after 4096 bytes")));
  EXPECT_THAT(results[1], HasSubstr("ended after 0 bytes"));
  EXPECT_THAT(results[2], HasSubstr("writing 4 KiB at offset 0: Bad file descriptor"));
  EXPECT_THAT(results[3], HasSubstr("no file 9"));
  EXPECT_EQ(results[4], "OK");
  EXPECT_EQ(results[~uint64_t{0}], "OK");
}

TEST_P(QueueContract, OffsetsPastFourGibibytesAreKept) {
  constexpr uint64_t kFar = uint64_t{5} << 30;
  const std::string written = fill(memory.blocks(0), 1);
  EXPECT_EQ(run(*queue, {Op::kWrite, 0, kFar, memory.blocks(0)}), "OK");
  EXPECT_EQ(std::filesystem::file_size(path(0)), kFar + kBlock);
  EXPECT_EQ(run(*queue, {Op::kRead, 0, kFar, memory.blocks(1)}), "OK");
  EXPECT_TRUE(text_of(memory.blocks(1)) == written);
}

TEST_P(QueueContract, AWakeEndsTheNextOrTheCurrentReapAndNoOther) {
  std::vector<Completion> completions;
  queue->wake();
  queue->reap(completions);
  for (int round = 0; round < 100; ++round) {
    const std::jthread waker([&] { queue->wake(); });
    queue->reap(completions);
  }
  EXPECT_THAT(completions, IsEmpty());

  queue->submit(std::vector<Request>{{Op::kWrite, 0, 0, memory.bytes}});
  queue->reap(completions);
  EXPECT_THAT(completions, SizeIs(1));
}

TEST_P(QueueContract, RequestsOutliveTheThreadThatSubmittedThem) {
  const std::string written = fill(memory.bytes, 1);
  std::thread([&] { queue->submit(full_batch()); }).join();
  finish_well(*queue, kDepth);
  fill(memory.bytes, 2);
  std::thread([&] { queue->submit(full_batch(Op::kRead)); }).join();
  finish_well(*queue, kDepth);
  EXPECT_TRUE(text_of(memory.bytes) == written);
}

TEST_P(QueueContract, TheDestructorWaitsForRequestsInFlight) {
  const std::string written = fill(memory.bytes, 1);
  std::thread([&] { queue->submit(full_batch()); }).join();
  std::thread([&] { queue.reset(); }).join();
  fill(memory.bytes, 2);
  EXPECT_TRUE(contents(0) == written);
}

TEST_P(QueueContract, NothingStaysInThePageCache) {
  struct statfs info{};
  ASSERT_EQ(fstatfs(fds[0].get(), &info), 0);
  if (info.f_type != EXT4_SUPER_MAGIC && info.f_type != XFS_SUPER_MAGIC) {
    GTEST_SKIP() << "only ext4 and XFS are known to drop pages as soon as they are asked";
  }
  const auto cached_pages = [&] {
    const size_t size = memory.bytes.size();
    void* view = mmap(nullptr, size, PROT_READ, MAP_SHARED, fds[0].get(), 0);
    std::vector<unsigned char> pages(size / kBlock);
    EXPECT_EQ(mincore(view, size, pages.data()), 0);
    munmap(view, size);
    return std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; });
  };
  EXPECT_EQ(run(*queue, {Op::kWrite, 0, 0, memory.bytes}), "OK");
  EXPECT_EQ(cached_pages(), 0);
  EXPECT_EQ(run(*queue, {Op::kRead, 0, 0, memory.blocks(0, 16)}), "OK");
  EXPECT_EQ(cached_pages(), 0);
}

class Uring : public Files {
 protected:
  void SetUp() override {
    open_files(false);
    require_io_uring();
  }
};

TEST_F(Uring, BuffersWorkInsideAcrossAndOutsideRegisteredPieces) {
  const auto queue = must(make_uring_queue(options, 4 * kBlock));
  if (queue->register_memory(memory.blocks(2, 10)) != 10 * kBlock) {
    GTEST_SKIP() << "this user may not lock 40 KiB more";
  }
  for (size_t first = 0; first < 13; ++first) {
    for (const size_t count : {1, 2, 4}) expect_round_trip(*queue, memory.blocks(first, count));
  }
}

TEST_F(Uring, ALockedMemoryLimitOf64KiBCapsWhatIsRegistered) {
  in_child([&] {
    set_limit(RLIMIT_MEMLOCK, 64 << 10);
    give_up_root();
    const auto queue = must(make_queue(options));
    EXPECT_LE(queue->register_memory(memory.bytes), 64 << 10);
    const std::string written = fill(memory.blocks(0, 100), 1);
    EXPECT_EQ(run(*queue, {Op::kWrite, 0, 0, memory.blocks(0)}), "OK");
    EXPECT_EQ(run(*queue, {Op::kWrite, 0, kBlock, memory.blocks(1, 99)}), "OK");
    EXPECT_EQ(run(*queue, {Op::kRead, 0, 0, memory.blocks(100, 100)}), "OK");
    EXPECT_TRUE(text_of(memory.blocks(100, 100)) == written);
  });
}

TEST_F(Uring, MemoryOverTheLockedLimitIsRegisteredInPart) {
  in_child([&] {
    constexpr size_t kLimit = 8 << 20;
    set_limit(RLIMIT_MEMLOCK, kLimit);
    give_up_root();
    const Memory large(2 * kLimit);
    const uint64_t registered = must(make_queue(options))->register_memory(large.bytes);
    EXPECT_LE(registered, kLimit);
    if (registered > 0) return;
    need(must(make_queue(options))->register_memory(large.bytes.first(kLimit / 4)) > 0,
         "lock memory, which this user's other processes hold");
    ADD_FAILURE() << "nothing was registered, though a part would have fitted";
  });
}

TEST_F(Uring, WhereItIsRefusedThreadsTakeOverWithOneNotice) {
  for (const auto& refusal : {std::pair(SYS_io_uring_setup, EPERM),
                              {SYS_io_uring_setup, ENOSYS},
                              {SYS_io_uring_setup, ENOMEM},
                              {SYS_io_uring_enter, EPERM},
                              {SYS_io_uring_register, EINVAL}}) {
    in_child([&] {
      refuse_call(refusal.first, refusal.second);
      std::unique_ptr<Queue> queue;
      const std::string notices = notices_of([&] {
        for (int i = 0; i < 2; ++i) queue = must(make_queue(options));
      });
      EXPECT_THAT(notices, HasSubstr("io_uring is not available"));
      EXPECT_EQ(std::ranges::count(notices, '\n'), 1);
      EXPECT_EQ(queue->name(), "threads");
      expect_round_trip(*queue, memory.blocks(0, 3));

      options.backend = IoBackend::kIoUring;
      EXPECT_THAT(error_of(make_queue(options)), HasSubstr("set io_backend"));
    });
  }
}

TEST_F(Uring, RequestsStillCompleteIfTheKernelStopsTakingThem) {
  in_child([&] {
    const auto queue = must(make_queue(options));
    ASSERT_EQ(queue->name(), "io_uring");
    refuse_call(SYS_io_uring_enter, EPERM);
    for (int round = 0; round < 2; ++round) {
      queue->submit(full_batch());
      EXPECT_THAT(finish(*queue, kDepth),
                  Each(::testing::Pair(::testing::_, HasSubstr("io_uring_enter"))));
    }
  });
}

TEST(MakeQueue, RefusesADepthOfZero) {
  EXPECT_THAT(error_of(make_queue({.depth = 0})), HasSubstr("queue_depth is 0"));
}

class FaultyQueue : public Files {
 protected:
  void SetUp() override {
    open_files(false);
    restart(1);
  }

  void restart(uint64_t seed) {
    faults = std::make_shared<Faults>();
    faults->seed = seed;
    queue = make_faulty_queue(must(make_queue(options)), faults);
  }

  std::shared_ptr<Faults> faults;
  std::unique_ptr<Queue> queue;
};

TEST_F(FaultyQueue, EachFaultHappensWhileItsRateIsSet) {
  const Request write{Op::kWrite, 0, 0, memory.blocks(0)};
  const Request read{Op::kRead, 0, 0, memory.blocks(1)};
  ASSERT_EQ(run(*queue, write), "OK");
  fill(write.buffer, 1);

  faults->write_error_rate = 1;
  EXPECT_THAT(run(*queue, write), HasSubstr("injected write fault"));
  faults->write_error_rate = 0;
  faults->lost_write_rate = 1;
  EXPECT_EQ(run(*queue, write), "OK");
  EXPECT_TRUE(contents(0) == std::string(kBlock, '\0'));

  faults->read_error_rate = 1;
  EXPECT_THAT(run(*queue, read), HasSubstr("injected read fault"));
  faults->read_error_rate = 0;
  faults->corrupt_read_rate = 1;
  EXPECT_EQ(run(*queue, read), "OK");
  int set_bits = 0;
  for (const std::byte byte : read.buffer)
    set_bits += std::popcount(std::to_integer<unsigned>(byte));
  EXPECT_EQ(set_bits, 1);
}

TEST_F(FaultyQueue, ASeedReplaysItsFaults) {
  const auto results_with = [&](uint64_t seed) {
    restart(seed);
    faults->write_error_rate = 0.5;
    queue->submit(full_batch());
    return finish(*queue, kDepth);
  };
  EXPECT_EQ(results_with(7), results_with(7));
  EXPECT_NE(results_with(7), results_with(8));
}

TEST_F(FaultyQueue, AHoldKeepsCompletionsBackButNotAWake) {
  faults->hold = true;
  queue->submit(std::vector<Request>{{Op::kWrite, 0, 0, memory.blocks(0)}});
  const std::jthread waker([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    queue->wake();
  });
  std::vector<Completion> completions;
  queue->reap(completions);
  ASSERT_THAT(completions, IsEmpty());
  faults->hold = false;
  finish_well(*queue, 1);
}

Transfer transfer_of(Op op, std::span<std::byte> buffer, bool direct = true) {
  const FileRef file{.direct = direct};
  return {{op, 0, 1000, buffer}, {&file, 1}};
}

TEST(Transfer, ResumesAfterShortAndInterruptedCalls) {
  std::vector<std::byte> buffer(100);
  Transfer transfer = transfer_of(Op::kRead, buffer);
  transfer.advance(30);
  for (const int error : {EINTR, EAGAIN, ECANCELED, EFAULT}) {
    transfer.advance(-error);
    ASSERT_FALSE(transfer.done());
    EXPECT_EQ(transfer.next().offset_bytes, 1030);
    EXPECT_EQ(transfer.next().buffer.data(), &buffer[30]);
    EXPECT_EQ(transfer.next().buffer.size(), 70);
  }
  transfer.advance(70);
  EXPECT_TRUE(transfer.done());
  EXPECT_EQ(error_of(transfer.status()), "OK");
}

TEST(Transfer, SplitsARequestAtTheKernelsLimit) {
  const Memory huge(size_t{1} << 31);
  Transfer transfer = transfer_of(Op::kWrite, huge.bytes);
  EXPECT_EQ(transfer.next().buffer.size(), 0x7ffff000);
  transfer.advance(0x7ffff000);
  EXPECT_EQ(transfer.next().buffer.size(), 0x1000);
}

TEST(Transfer, EndsInAnErrorWhenNoProgressIsMade) {
  std::vector<std::byte> buffer(100);
  for (const auto& [result, message] : {std::pair(0, "took no more after 10 bytes"),
                                        {-ENOSPC, "No space left"},
                                        {-EIO, "DATA_LOSS"},
                                        {-EAGAIN, "temporarily unavailable"}}) {
    Transfer transfer = transfer_of(Op::kWrite, buffer);
    transfer.advance(10);
    for (int call = 0; call < 100'000 && !transfer.done(); ++call) transfer.advance(result);
    EXPECT_THAT(error_of(transfer.status()), HasSubstr(message));
  }
}

TEST(Transfer, ABufferedWriteFailsWithItsFlushButNotForLackOfOne) {
  std::vector<std::byte> buffer(100);
  for (const int error : {EIO, ENOSYS}) {
    Transfer transfer = transfer_of(Op::kWrite, buffer, false);
    transfer.advance(100);
    ASSERT_EQ(transfer.next().kind, Call::Kind::kFlush);
    while (!transfer.done()) transfer.advance(-error);
    EXPECT_EQ(transfer.status().ok(), error == ENOSYS);
  }
}

}  // namespace
}  // namespace spillway::io
