#include "tests/device/simulated_gpu.h"

#include <sys/mman.h>

#include <cstring>
#include <stdexcept>

#include "core/sizes.h"
#include "core/threads.h"

namespace spillway::testing {
namespace {

constexpr uint64_t kAddressSpace = Bytes::gib(16).count();
constexpr uint64_t kPage = 4096;

std::byte* reserve(int protection) {
  void* start =
      mmap(nullptr, kAddressSpace, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return static_cast<std::byte*>(start);
}

bool within_one(const std::map<const std::byte*, uint64_t>& ranges, const void* address,
                uint64_t bytes) {
  const auto* begin = static_cast<const std::byte*>(address);
  const auto after = ranges.upper_bound(begin);
  if (after == ranges.begin()) return bytes == 0;
  const auto [start, size] = *std::prev(after);
  return bytes == 0 || begin + bytes <= start + size;
}

}  // namespace

struct SimulatedGpu::Point {
  std::optional<Clock::time_point> reached;
};

SimulatedGpu::SimulatedGpu(const GpuModel& model)
    : model_(model),
      addresses_(reserve(PROT_NONE)),
      backing_(reserve(PROT_READ | PROT_WRITE)),
      random_(model.seed) {
  if (!model.poison) madvise(backing_, kAddressSpace, MADV_HUGEPAGE);
}

SimulatedGpu::~SimulatedGpu() {
  while (!streams_.empty()) destroy_stream(&streams_.back());
  munmap(addresses_, kAddressSpace);
  munmap(backing_, kAddressSpace);
}

std::byte* SimulatedGpu::allocate(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes > model_.memory_bytes - used_bytes_) return nullptr;
  if (next_offset_ + bytes > kAddressSpace) throw std::length_error("the card is out of addresses");
  std::byte* const address = addresses_ + next_offset_;
  next_offset_ += round_up(bytes + 1, tier::Device::kAlignment);
  used_bytes_ += allocations_[address] = bytes;
  poison(backing_of(address), bytes);
  return address;
}

void SimulatedGpu::free(std::byte* address) {
  const std::lock_guard lock(mutex_);
  const uint64_t bytes = allocations_.at(address);
  allocations_.erase(address);
  used_bytes_ -= bytes;
  ++frees_;
  poison(backing_of(address), bytes);
  // Large ones go back to the kernel. Whoever still uses them is caught by `view`.
  if (const uint64_t first = round_up(address - addresses_, kPage); bytes > 16 * kPage) {
    madvise(backing_ + first, (bytes / kPage - 1) * kPage, MADV_DONTNEED);
  }
}

tier::DeviceMemory SimulatedGpu::memory() const {
  const std::lock_guard lock(mutex_);
  return {model_.memory_bytes, model_.memory_bytes - used_bytes_};
}

bool SimulatedGpu::owns(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(addresses_) <
         kAddressSpace;
}

std::byte* SimulatedGpu::backing_of(const void* address) const {
  return backing_ + (static_cast<const std::byte*>(address) - addresses_);
}

std::byte* SimulatedGpu::view(const void* address, uint64_t bytes) {
  if (bytes == 0) return backing_;
  if (!owns(address)) throw std::invalid_argument("a host address was given as a device's");
  const std::lock_guard lock(mutex_);
  if (!within_one(allocations_, address, bytes)) violations_ += "freed memory was used\n";
  return backing_of(address);
}

void SimulatedGpu::poison(std::byte* memory, uint64_t bytes) const {
  if (model_.poison) std::memset(memory, 0xff, bytes);
}

SimulatedGpu::Stream* SimulatedGpu::create_stream() {
  const std::lock_guard lock(mutex_);
  Stream& stream = streams_.emplace_back();
  stream.thread = start_thread("simulated-gpu", [this, &stream] { run(stream); });
  return &stream;
}

void SimulatedGpu::destroy_stream(Stream* stream) {
  std::unique_lock lock(mutex_);
  stream->stopping = true;
  stream->has_work.notify_one();
  lock.unlock();
  stream->thread.join();
  lock.lock();
  streams_.remove_if([&](const Stream& each) { return &each == stream; });
}

void SimulatedGpu::enqueue(Stream* stream, Operation operation) {
  const std::lock_guard lock(mutex_);
  operation.enqueued = Clock::now();
  if (operation.end && model_.jitter.count() > 0 && random_() % 8 == 0) {
    operation.duration += std::chrono::microseconds(random_() % model_.jitter.count());
  }
  stream->operations.push_back(std::move(operation));
  stream->has_work.notify_one();
}

// The stream keeps its own clock, so a thread that wakes late catches up.
void SimulatedGpu::run(Stream& stream) {
  Clock::time_point clock;
  while (true) {
    std::unique_lock lock(mutex_);
    stream.has_work.wait(lock, [&] { return stream.stopping || !stream.operations.empty(); });
    if (stream.operations.empty()) return;
    const Operation operation = std::move(stream.operations.front());
    stream.operations.pop_front();
    clock = std::max(clock, operation.enqueued);
    if (operation.awaits) {
      reached_.wait(lock, [&] { return operation.awaits->reached.has_value(); });
      clock = std::max(clock, *operation.awaits->reached);
    }
    if (operation.reaches) {
      operation.reaches->reached = clock;
      reached_.notify_all();
    }
    lock.unlock();
    if (!operation.end || calls_left_ <= 0) continue;

    if (operation.begin) operation.begin();
    const Clock::time_point start = clock;
    clock += std::chrono::duration_cast<Clock::duration>(operation.duration);
    std::this_thread::sleep_until(clock);
    operation.end(start);
  }
}

void SimulatedGpu::launch(Stream* stream, Seconds duration,
                          std::function<void(Clock::time_point)> work) {
  if (!work) work = [](Clock::time_point) {};
  enqueue(stream, {.duration = duration, .end = std::move(work)});
}

// The source is read, and the target written, only at the very end.
void SimulatedGpu::copy(Stream* stream, tier::Direction direction, void* to, const void* from,
                        uint64_t bytes) {
  using enum tier::Direction;
  if (bytes == 0) return;
  Seconds duration{};
  if (direction != kWithin) {
    duration = model_.latency + Seconds(static_cast<double>(bytes) / model_.link_bytes_per_second);
    const std::lock_guard lock(mutex_);
    if (!within_one(pinned_, direction == kUp ? from : to, bytes)) {
      violations_ += "a copy's host memory is not within one pinned range\n";
    }
  }
  const auto target = [=, this] {
    return direction == kDown ? static_cast<std::byte*>(to) : view(to, bytes);
  };
  enqueue(stream, {.duration = duration,
                   .begin = [=, this] { poison(target(), bytes); },
                   .end =
                       [=, this](Clock::time_point) {
                         std::memcpy(target(), direction == kUp ? from : view(from, bytes), bytes);
                       }});
}

std::shared_ptr<SimulatedGpu::Point> SimulatedGpu::record(Stream* stream) {
  auto point = std::make_shared<Point>();
  enqueue(stream, {.reaches = point});
  return point;
}

void SimulatedGpu::wait(Stream* stream, std::shared_ptr<Point> point) {
  enqueue(stream, {.awaits = std::move(point)});
}

void SimulatedGpu::synchronize(const Point& point) {
  std::unique_lock lock(mutex_);
  reached_.wait(lock, [&] { return point.reached.has_value(); });
}

void SimulatedGpu::pin(std::span<std::byte> host) {
  const std::lock_guard lock(mutex_);
  if (within_one(pinned_, host.data(), 1)) violations_ += "memory was pinned twice\n";
  pinned_[host.data()] = host.size();
}

void SimulatedGpu::unpin(const void* host) {
  const std::lock_guard lock(mutex_);
  if (pinned_.erase(static_cast<const std::byte*>(host)) == 0) {
    violations_ += "memory was unpinned that was not pinned\n";
  }
}

void SimulatedGpu::violate(const std::string& rule) {
  const std::lock_guard lock(mutex_);
  violations_ += rule + "\n";
}

std::string SimulatedGpu::take_violations() {
  const std::lock_guard lock(mutex_);
  return std::exchange(violations_, {});
}

}  // namespace spillway::testing
