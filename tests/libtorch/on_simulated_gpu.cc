// Makes the simulated card a device of LibTorch: its streams, events and caching allocator.
// simulated_kernels.cc has its operations.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <map>

#include "libtorch/accelerator.h"
#include "tests/device/simulated_device.h"
#include "tests/libtorch/test_device.h"

namespace spillway::testing {
namespace {

using Point = std::shared_ptr<SimulatedGpu::Point>;

const c10::Device simulated_device(c10::kPrivateUse1, 0);
constexpr c10::StreamId kStreams = 2;
thread_local c10::StreamId current_id = 0;
void (*make_way)(c10::DeviceIndex) = nullptr;

SimulatedGpu::Stream* stream_of(c10::StreamId id) {
  static const std::array<SimulatedGpu::Stream*, kStreams> streams = {
      simulated_gpu()->create_stream(), simulated_gpu()->create_stream()};
  return streams.at(id);
}

void finish_all() {
  for (c10::StreamId id = 0; id < kStreams; ++id) simulated_gpu()->finish(stream_of(id));
}

// As CUDA's does, it hands a freed block at once to later work on the same stream, and tells those
// who watch before it takes more of the card.
class Allocator final : public c10::DeviceAllocator {
 public:
  static Allocator& instance() {
    static auto* const allocator = new Allocator;
    return *allocator;
  }

  at::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, simulated_device};
    const std::lock_guard lock(mutex_);
    const Kind kind(current_id, bytes);
    void* block = nullptr;
    if (const auto cached = cache_.find(kind); cached != cache_.end()) {
      block = cache_.extract(cached).mapped();
    } else {
      if (make_way != nullptr) make_way(0);
      block = simulated_gpu()->allocate(bytes);
      if (block == nullptr) {
        emptyCache({});
        block = simulated_gpu()->allocate(bytes);
      }
      TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr, "the simulated card is full");
    }
    live_[block] = {kind, false};
    return {block, block, [](void* freed) { instance().free(freed); }, simulated_device};
  }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    const std::lock_guard lock(mutex_);
    finish_all();
    for (const auto& [kind, block] : cache_) simulated_gpu()->free(static_cast<std::byte*>(block));
    cache_.clear();
  }

  void recordStream(const at::DataPtr& data, c10::Stream /*stream*/) override {
    const std::lock_guard lock(mutex_);
    if (const auto block = live_.find(data.get()); block != live_.end())
      block->second.shared = true;
  }

  bool initialized() override { return true; }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the simulated card has no copy-on-write");
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    return {};
  }
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex /*index*/) override {}

 private:
  using Kind = std::pair<c10::StreamId, size_t>;
  struct Live {
    Kind kind;
    bool shared;
  };

  void free(void* block) {
    const std::lock_guard lock(mutex_);
    const Live live = live_.extract(block).mapped();
    if (live.shared) finish_all();
    cache_.emplace(live.kind, block);
  }

  std::recursive_mutex mutex_;
  std::map<void*, Live> live_;
  std::multimap<Kind, void*> cache_;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, simulated_device, id);
  }

  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return simulated_device; }
  c10::Device getDevice() const override { return simulated_device; }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}

  c10::Stream getStream(c10::Device /*device*/) const override { return stream(current_id); }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return stream(1);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_id, next.id()));
  }
  void* getStreamNativeHandle(c10::Stream of) const override { return stream_of(of.id()); }
  void synchronizeStream(const c10::Stream& of) const override {
    simulated_gpu()->finish(stream_of(of.id()));
  }
  void recordDataPtrOnStream(const at::DataPtr& data, const c10::Stream& on) const override {
    Allocator::instance().recordStream(data, on);
  }

  void record(void** event, const c10::Stream& on, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Point;
    *static_cast<Point*>(*event) = simulated_gpu()->record(stream_of(on.id()));
  }
  void block(void* event, const c10::Stream& on) const override {
    if (event != nullptr) simulated_gpu()->wait(stream_of(on.id()), *static_cast<Point*>(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Point*>(event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
};

}  // namespace

std::optional<c10::Device> find_test_device() {
  [[maybe_unused]] static const bool registered = [] {
    c10::register_privateuse1_backend("simulated");
    const c10::impl::DeviceGuardImplRegistrar guard(c10::kPrivateUse1, new Guard);
    c10::SetAllocator(c10::kPrivateUse1, &Allocator::instance());
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    // Work that is still on a stream at exit would run LibTorch's kernels while it unloads.
    return std::atexit(&finish_all) == 0;
  }();
  return simulated_device;
}

}  // namespace spillway::testing

c10::DeviceType spillway::libtorch::accelerator_type() { return c10::kPrivateUse1; }

void spillway::libtorch::watch_allocator(void (*make_way)(c10::DeviceIndex)) {
  testing::make_way = make_way;
}
