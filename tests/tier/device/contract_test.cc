// What every device promises: the simulated one, CUDA on its stand-in, and CUDA on a GPU.

#include <future>

#include "tests/engine/fixture.h"
#include "tests/tier/device/workbench.h"

namespace spillway::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;
using tier::Direction;

constexpr size_t kBytes = 100'003;
// The implementations do not act on it.
constexpr auto kReason = tier::Reason::kDownloadBeforeRead;

class DeviceContract : public ::testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_DEVICE();
    bench.emplace();
    device = &bench->device();
    memory = bench->allocate(kBytes);
  }

  std::optional<Workbench> bench;
  tier::Device* device = nullptr;
  std::span<std::byte> memory;
  const ByteVector values = random_bytes(kBytes, 1);
};

TEST_F(DeviceContract, AStreamCopiesUpWithinAndDownInOrder) {
  const auto second = bench->allocate(kBytes);
  bench->write(bench->stream(), memory, values);
  must(device->copy(bench->stream(), Direction::kWithin, second.data(), memory.data(), kBytes));
  bench->write(bench->stream(), memory, random_bytes(kBytes, 2));
  bench->write(bench->stream(), memory.first(0), {});
  EXPECT_EQ(bench->finished(bench->read(bench->stream(), second)), values);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(second.data()) % tier::Device::kAlignment, 0);
}

TEST_F(DeviceContract, AWaitHoldsBackAnotherStreamEvenAfterItsEventIsDroppedAndReused) {
  back_end::dawdle(bench->stream(), 30ms);
  bench->write(bench->stream(), memory, values);
  must(device->wait(bench->other_stream(), *must(device->record(bench->stream())), kReason));
  for (int i = 0; i < 4; ++i) must(device->record(bench->other_stream()));
  EXPECT_EQ(bench->finished(bench->read(bench->other_stream(), memory)), values);
}

TEST_F(DeviceContract, SynchronizingEndsOnceTheWorkBeforeTheEventIsDoneOnAnyThread) {
  back_end::dawdle(bench->stream(), 30ms);
  bench->write(bench->stream(), memory, values);
  const auto read = bench->read(bench->stream(), memory);
  const tier::EventPtr event =
      std::async([&] { return must(device->record(bench->stream())); }).get();
  std::async([&] { must(device->synchronize(*event, kReason)); }).get();
  EXPECT_TRUE(std::ranges::equal(read, values));
}

TEST_F(DeviceContract, NeitherTheCallerNorTheOtherStreamWaitsForAStreamThatIsBusy) {
  bench->write(bench->stream(), memory, values);
  back_end::finish(bench->stream());
  back_end::dawdle(bench->stream(), 500ms);
  bench->write(bench->stream(), memory, random_bytes(kBytes, 2));
  const auto read = bench->read(bench->other_stream(), memory);
  must(device->synchronize(*must(device->record(bench->other_stream())), kReason));
  EXPECT_TRUE(std::ranges::equal(read, values));
}

TEST_F(DeviceContract, RunningOutOfMemoryIsAnErrorThatLeavesItUsable) {
  const tier::DeviceMemory before = must(device->memory());
  EXPECT_TRUE(absl::IsResourceExhausted(device->allocate(before.total_bytes + 1).status()));
  std::byte* const large = must(device->allocate(Bytes::mib(64).count()));
  EXPECT_LE(must(device->memory()).free_bytes, before.free_bytes - Bytes::mib(60).count());
  device->free(large);
  EXPECT_GT(must(device->memory()).free_bytes, before.free_bytes - Bytes::mib(60).count());
}

TEST_F(DeviceContract, PinningKeepsTheBytesAndUnpinningWaitsForCopies) {
  ByteVector host = values;
  const auto bytes = std::as_writable_bytes(std::span(host));
  must(device->pin(bytes));
  must(device->copy(bench->stream(), Direction::kUp, memory.data(), bytes.data(), kBytes / 2));
  back_end::dawdle(bench->stream(), 30ms);
  must(device->copy(bench->stream(), Direction::kDown, &bytes[kBytes / 2], memory.data(), 1000));
  device->unpin(bytes);
  EXPECT_TRUE(std::equal(&host[kBytes / 2], &host[kBytes / 2 + 1000], values.begin()));
}

TEST_F(DeviceContract, AnIndexThatDoesNotExistIsNamed) {
  EXPECT_THAT(error_of(tier::open_device(99)), HasSubstr("there is no GPU 99"));
}

}  // namespace
}  // namespace spillway::testing
