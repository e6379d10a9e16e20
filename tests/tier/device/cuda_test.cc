// The CUDA device against what the runtime may do to it.

#include "tests/cuda/stand_in.h"
#include "tests/engine/fixture.h"
#include "tests/tier/device/workbench.h"

namespace spillway::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr size_t kBytes = 64 << 10;

class Cuda : public ::testing::Test {
 protected:
  Cuda() { reset_cuda_stand_in(); }
  ~Cuda() override {
    EXPECT_EQ(cuda_stand_in()->open_handles, 0);
    EXPECT_EQ(cudaGetLastError(), cudaSuccess) << "it would be blamed on the caller's next kernel";
    reset_cuda_stand_in();
  }

  // A few steps on device 1.
  static absl::Status train(Engine& engine, Workbench& bench) {
    SPILLWAY_RETURN_IF_ERROR(engine.use_device(1));
    SPILLWAY_ASSIGN_OR_RETURN(const Parameter layer,
                              engine.add_parameter({"fc", DType::kFloat32, kBytes / 4}));
    for (int step = 0; step < 3; ++step) {
      {
        SPILLWAY_ASSIGN_OR_RETURN(const Lease lease,
                                  engine.lease(layer.weights, Access::kRead, bench.stream()));
        SPILLWAY_RETURN_IF_ERROR(engine.accumulate(layer.gradient, lease.bytes(), bench.stream()));
      }
      SPILLWAY_RETURN_IF_ERROR(engine.step({&layer, 1}, {}).status());
    }
    return engine.synchronize();
  }

  static cudaError_t end_capture(cudaStream_t stream) {
    cudaGraph_t graph = nullptr;
    const cudaError_t result = cudaStreamEndCapture(stream, &graph);
    cudaGraphDestroy(graph);
    return result;
  }

  const ScratchDir dir;
  const Config config = config_in(dir, Bytes::kib(256));
};

TEST_F(Cuda, AStubAnOldDriverAndNoCardAllMeanNoGpuAndTheStoreWorksOn) {
  for (const auto& [error, reason] : {std::pair(cudaErrorStubLibrary, "stub"),
                                      {cudaErrorInsufficientDriver, "driver is missing, or older"},
                                      {cudaErrorNoDevice, "CUDA_VISIBLE_DEVICES"}}) {
    cuda_stand_in()->driver = error;
    Store store = must(Store::create(config));
    EXPECT_THAT(error_of(store.use_device()), AllOf(HasSubstr("UNAVAILABLE"), HasSubstr(reason)));
    EXPECT_EQ(copy_of(must(store.lease(add_random(store, kBytes, 0)))), random_bytes(kBytes, 0));
  }
}

TEST_F(Cuda, ReadingWhatIsResidentOnTheDefaultStreamTakesNoCallAndIsStillWaitedFor) {
  Config roomy = config;
  roomy.device_budget = Bytes(2 * kBytes);
  Engine store = must(Engine::create(roomy));
  must(store.use_device(0));
  const TensorId id = add_random(store, kBytes, 0);
  const auto lease = [&](DeviceStream on) { return must(store.lease(id, Access::kRead, on)); };
  for (uint64_t seed = 0; seed < 3; ++seed) {
    (void)lease({});
    must(store.synchronize());
    ByteVector seen;
    const uint64_t calls = cuda_stand_in()->calls;
    const std::byte* const data = lease({}).bytes().data();
    EXPECT_EQ(cuda_stand_in()->calls, calls);
    {
      const Lease late = lease({});
      cuda_stand_in()->launch(nullptr, [&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
        const std::byte* const bytes = cuda_stand_in()->cards[0].view(data, kBytes);
        seen.assign(reinterpret_cast<const uint8_t*>(bytes),
                    reinterpret_cast<const uint8_t*>(bytes) + kBytes);
      });
    }
    must(write_all(store, id, random_bytes(kBytes, seed + 1)));
    EXPECT_EQ(lease({}).bytes().data(), data);
    cuda_stand_in()->finish(nullptr);
    EXPECT_EQ(seen, random_bytes(kBytes, seed));
  }
}

TEST_F(Cuda, AStoreThatUsesNoDeviceMakesNoContext) {
  Store store = must(Store::create(config));
  add_random(store, kBytes, 0);
  EXPECT_FALSE(cuda_stand_in()->has_context[0] || cuda_stand_in()->has_context[1]);
}

TEST_F(Cuda, TheCallersCurrentDeviceStaysAsItWas) {
  Workbench bench;
  ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
  Engine engine = must(Engine::create(config));
  must(train(engine, bench));
  int current = -1;
  ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
  EXPECT_EQ(current, 0);
  EXPECT_EQ(cuda_stand_in()->cards[0].memory().free_bytes, GpuModel{}.memory_bytes);
  EXPECT_EQ(engine.stats().device_name, "Stand-in (cuda:1)");
}

TEST_F(Cuda, TrainingOnTheSecondDeviceNeverWakesTheFirst) {
  Engine engine = must(Engine::create(config));
  must(engine.use_device(1));
  Workbench bench;  // makes it current
  must(train(engine, bench));
  EXPECT_FALSE(cuda_stand_in()->has_context[0]);
}

TEST_F(Cuda, AStreamThatCapturesAGraphIsRefusedAndNothingIsLost) {
  Workbench bench;
  Engine engine = must(Engine::create(config));
  auto* const stream = static_cast<cudaStream_t>(bench.stream().handle);
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_THAT(error_of(train(engine, bench)), HasSubstr("capturing a CUDA graph"));
  EXPECT_EQ(end_capture(stream), cudaSuccess);
  must(train(engine, bench));
}

TEST_F(Cuda, AWholeRunLeavesTheCaptureOfAnotherStreamIntact) {
  Workbench bench;
  Engine engine = must(Engine::create(config));
  auto* const stream = static_cast<cudaStream_t>(bench.other_stream().handle);
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_EQ(error_of(train(engine, bench)), "OK");
  EXPECT_EQ(end_capture(stream), cudaSuccess);
}

TEST_F(Cuda, AnUploadWaitsOnceForManyChunks) {
  Workbench bench;
  Engine engine = must(Engine::create(config_in(dir, Bytes::mib(16))));
  must(engine.use_device(1));
  const TensorId id = add_random(engine, 128 * engine.stats().chunk_bytes, 0);
  cuda_stand_in()->cards[1].set_link_rate(2e7);
  const uint64_t before = cuda_stand_in()->event_waits;
  (void)must(engine.lease(id, Access::kRead, bench.stream()));
  must(engine.synchronize());
  EXPECT_LE(cuda_stand_in()->event_waits - before, 128 / 8);
}

TEST_F(Cuda, ALeaseOfAResidentTensorMakesTwoCallsOfTheRuntime) {
  Workbench bench;
  Engine engine = must(Engine::create(config));
  must(engine.use_device(1));
  const TensorId id = add_random(engine, kBytes, 0);
  const auto calls_after = [&](int leases) {
    for (int i = 0; i < leases; ++i) (void)must(engine.lease(id, Access::kRead, bench.stream()));
    must(engine.synchronize());
    return cuda_stand_in()->calls.load();
  };
  const uint64_t before = calls_after(10);
  EXPECT_EQ(calls_after(100) - before, 2 * 100);
}

TEST_F(Cuda, WhereTheHostBudgetCannotBePinnedItTrainsUnpinnedAndSaysSo) {
  Workbench bench;
  cuda_stand_in()->registration = cudaErrorMemoryAllocation;
  Engine engine = must(Engine::create(config));
  ::testing::internal::CaptureStderr();
  must(train(engine, bench));
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("cannot be pinned"));
  (void)must(engine.lease(add_random(engine, 1, 0), Access::kRead, bench.stream()));
  engine = must(Engine::create(config));
  EXPECT_THAT(back_end::take_violations(), HasSubstr("not within one pinned range"));
}

TEST_F(Cuda, AStickyErrorAtAnyCallIsNamedAndLeaksNothing) {
  for (int calls = 0; calls < 200; calls += 3) {
    SCOPED_TRACE(calls);
    {
      Workbench bench;
      Engine engine = must(Engine::create(config));
      cuda_stand_in()->cards[1].fail_after(calls);
      EXPECT_THAT(error_of(train(engine, bench)), HasSubstr("CUDA error 700 (an illegal address)"));
    }
    EXPECT_EQ(cuda_stand_in()->open_handles, 0);
    reset_cuda_stand_in();
  }
}

}  // namespace
}  // namespace spillway::testing
