#include "tests/tier/device/simulated_gpu.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

#include "core/sizes.h"

namespace spillway::testing {
namespace {

constexpr uint64_t kPage = 4096;
constexpr uint64_t kAlignment = 512;  // as cudaMalloc gives

std::byte* map_addresses(uint64_t bytes, int protection) {
  void* start =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return static_cast<std::byte*>(start);
}

using Ranges = std::map<const std::byte*, uint64_t>;

// The end of the range that holds the address, or the address if none does.
const std::byte* end_of_range(const Ranges& ranges, const std::byte* address) {
  const auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return address;
  return std::max(address, std::prev(after)->first + std::prev(after)->second);
}

bool covers(const Ranges& ranges, const void* address, uint64_t bytes) {
  const auto* at = static_cast<const std::byte*>(address);
  for (const std::byte* const end = at + bytes; at < end;) {
    const std::byte* const next = end_of_range(ranges, at);
    if (next == std::exchange(at, next)) return false;
  }
  return true;
}

}  // namespace

struct SimulatedGpu::Point {
  std::optional<Clock::time_point> reached;
};

SimulatedGpu::SimulatedGpu(const GpuModel& model)
    : model_(model),
      addresses_(map_addresses(model.address_bytes, PROT_NONE)),
      backing_(map_addresses(model.address_bytes, PROT_READ | PROT_WRITE)),
      random_(model.seed) {
  if (!model.poison) madvise(backing_, model_.address_bytes, MADV_HUGEPAGE);
}

SimulatedGpu::~SimulatedGpu() {
  while (!streams_.empty()) destroy_stream(&streams_.back());
  munmap(addresses_, model_.address_bytes);
  munmap(backing_, model_.address_bytes);
}

std::byte* SimulatedGpu::allocate(uint64_t bytes) {
  if (!take(bytes)) return nullptr;
  std::byte* const address = reserve(bytes);
  map(address, bytes);
  return address;
}

void SimulatedGpu::free(std::byte* address) { give_back(unmap(address)); }

bool SimulatedGpu::take(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes > model_.memory_bytes - used_bytes_) return false;
  counts_.peak_bytes = std::max(counts_.peak_bytes, used_bytes_ += bytes);
  return true;
}

void SimulatedGpu::give_back(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  used_bytes_ -= bytes;
  counts_.freed_bytes += bytes;
}

std::byte* SimulatedGpu::reserve(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (next_offset_ + bytes > model_.address_bytes)
    throw std::length_error("the card is out of addresses");
  return addresses_ + std::exchange(next_offset_, next_offset_ + round_up(bytes + 1, kAlignment));
}

void SimulatedGpu::map(std::byte* address, uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  allocations_[address] = bytes;
  poison(backing_of(address), bytes);
}

uint64_t SimulatedGpu::unmap(std::byte* address) {
  const std::lock_guard lock(mutex_);
  const uint64_t bytes = allocations_.at(address);
  allocations_.erase(address);
  poison(backing_of(address), bytes);
  // Large ones go back to the kernel. Whoever still uses them is caught by `view`.
  if (const uint64_t first = round_up(address - addresses_, kPage); bytes > 16 * kPage) {
    madvise(backing_ + first, (bytes / kPage - 1) * kPage, MADV_DONTNEED);
  }
  return bytes;
}

SimulatedGpu::Counts SimulatedGpu::counts() const {
  const std::lock_guard lock(mutex_);
  return counts_;
}

tier::DeviceMemory SimulatedGpu::memory() const {
  const std::lock_guard lock(mutex_);
  return {model_.memory_bytes, model_.memory_bytes - used_bytes_};
}

bool SimulatedGpu::owns(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(addresses_) <
         model_.address_bytes;
}

std::byte* SimulatedGpu::backing_of(const void* address) const {
  return backing_ + (static_cast<const std::byte*>(address) - addresses_);
}

std::byte* SimulatedGpu::view(const void* address, uint64_t bytes) {
  if (bytes == 0) return backing_;
  if (!owns(address)) throw std::invalid_argument("a host address was given as a device's");
  const std::lock_guard lock(mutex_);
  if (!covers(allocations_, address, bytes)) violations_ += "freed memory was used\n";
  return backing_of(address);
}

void SimulatedGpu::poison(std::byte* memory, uint64_t bytes) const {
  // A test may fill a card that is larger than the host's memory, at once or piece by piece.
  if (!model_.poison || used_bytes_ > Bytes::gib(4).count()) return;
  std::memset(memory, 0xff, std::min(bytes, Bytes::mib(256).count()));
}

SimulatedGpu::Stream* SimulatedGpu::create_stream() {
  const std::lock_guard lock(mutex_);
  return &streams_.emplace_back();
}

void SimulatedGpu::destroy_stream(Stream* stream) {
  std::unique_lock lock(mutex_);
  stream->stopping = true;
  stream->has_work.notify_one();
  lock.unlock();
  if (stream->thread.joinable()) stream->thread.join();
  lock.lock();
  streams_.remove_if([&](const Stream& each) { return &each == stream; });
}

void SimulatedGpu::enqueue(Stream* stream, Operation operation) {
  const std::lock_guard lock(mutex_);
  if (stream == nullptr) {
    if (default_stream_ == nullptr) default_stream_ = &streams_.emplace_back();
    stream = default_stream_;
  }
  operation.enqueued = Clock::now();
  // Waking the stream's thread for this would cost far more than a real event does.
  if (operation.reaches && stream->idle) {
    operation.reaches->reached = operation.enqueued;
    return;
  }
  stream->idle = false;
  if (!stream->thread.joinable()) stream->thread = std::thread([this, stream] { run(*stream); });
  if (operation.end && model_.jitter.count() > 0 && random_() % 8 == 0) {
    operation.duration += std::chrono::microseconds(random_() % model_.jitter.count());
  }
  stream->operations.push_back(std::move(operation));
  stream->has_work.notify_one();
}

// The stream keeps its own clock, so a thread that wakes late catches up.
void SimulatedGpu::run(Stream& stream) {
  pthread_setname_np(pthread_self(), "simulated-gpu");
  Clock::time_point clock;
  while (true) {
    std::unique_lock lock(mutex_);
    stream.idle = stream.operations.empty();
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

void SimulatedGpu::copy(Stream* stream, tier::Direction direction, void* to, const void* from,
                        uint64_t bytes) {
  using enum tier::Direction;
  if (direction != kWithin &&
      pinning_of(direction == kUp ? from : to, bytes) != Pinning::kWithinOne) {
    violate("a copy's host memory is not within one pinned range");
  }
  copy_unchecked(stream, direction, to, from, bytes);
}

// The source is read, and the target written, only at the very end.
void SimulatedGpu::copy_unchecked(Stream* stream, tier::Direction direction, void* to,
                                  const void* from, uint64_t bytes) {
  using enum tier::Direction;
  if (bytes == 0) return;
  const Seconds duration =
      direction == kWithin
          ? Seconds()
          : Seconds(model_.latency) + Seconds(static_cast<double>(bytes) / link_bytes_per_second_);
  uint64_t& queued = queued_copies_.at(static_cast<size_t>(direction));
  {
    const std::lock_guard lock(mutex_);
    Copies& copies = direction == kUp     ? counts_.up
                     : direction == kDown ? counts_.down
                                          : counts_.within;
    copies = {copies.bytes + bytes, std::max(copies.most_queued, ++queued)};
  }
  const auto target = [=, this] {
    return direction == kDown ? static_cast<std::byte*>(to) : view(to, bytes);
  };
  enqueue(stream, {.duration = duration,
                   .begin = [=, this] { poison(target(), bytes); },
                   .end =
                       [=, this, &queued](Clock::time_point) {
                         std::memcpy(target(), direction == kUp ? from : view(from, bytes), bytes);
                         const std::lock_guard lock(mutex_);
                         --queued;
                       }});
}

void SimulatedGpu::copy_rows(Stream* stream, const tier::Rows& rows) {
  {
    const std::lock_guard lock(mutex_);
    counts_.within.bytes += rows.count * rows.row_bytes;
  }
  launch(stream, {}, [this, rows](Clock::time_point) {
    for (uint64_t row = 0; row < rows.count; ++row) {
      std::memcpy(view(rows.to + row * rows.to_stride_bytes, rows.row_bytes),
                  view(rows.from + row * rows.from_stride_bytes, rows.row_bytes), rows.row_bytes);
    }
  });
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

bool SimulatedGpu::has_reached(const Point& point) const {
  const std::lock_guard lock(mutex_);
  return point.reached.has_value();
}

bool SimulatedGpu::has_work() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(streams_, [](const Stream& each) { return !each.idle; });
}

void SimulatedGpu::finish_all() {
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<Point>> points;
  for (Stream& stream : streams_) {
    if (stream.stopping || !stream.thread.joinable()) continue;
    stream.operations.push_back(
        {.enqueued = Clock::now(), .reaches = points.emplace_back(std::make_shared<Point>())});
    stream.has_work.notify_one();
  }
  for (const auto& point : points) reached_.wait(lock, [&] { return point->reached.has_value(); });
}

void SimulatedGpu::pin(std::span<std::byte> host) {
  if (pinning_of(host.data(), host.size()) != Pinning::kNone) violate("memory was pinned twice");
  const std::lock_guard lock(mutex_);
  counts_.pinned_bytes += pinned_[host.data()] = host.size();
}

uint64_t SimulatedGpu::unpin(const void* host) {
  const std::lock_guard lock(mutex_);
  const auto range = pinned_.extract(static_cast<const std::byte*>(host));
  if (!range) violations_ += "memory was unpinned that was not pinned\n";
  const uint64_t bytes = range ? range.mapped() : 0;
  counts_.pinned_bytes -= bytes;
  return bytes;
}

SimulatedGpu::Pinning SimulatedGpu::pinning_of(const void* host, uint64_t bytes) const {
  const auto* const begin = static_cast<const std::byte*>(host);
  const std::lock_guard lock(mutex_);
  const std::byte* const end = end_of_range(pinned_, begin);
  if (end >= begin + bytes) return Pinning::kWithinOne;
  const auto next = pinned_.upper_bound(begin);
  const bool clear = end == begin && (next == pinned_.end() || next->first >= begin + bytes);
  return clear ? Pinning::kNone : Pinning::kPartly;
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
