// A card in software: memory that the host cannot touch, and streams that run on threads of their
// own, late and in no order among themselves. Safe from several threads.
#pragma once

#include <atomic>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <span>
#include <thread>

#include "tier/device/device.h"

namespace spillway::testing {

struct GpuModel {
  uint64_t seed = 0;
  uint64_t memory_bytes = Bytes::mib(256).count();
  // No address is used twice, so a stale one is always caught.
  uint64_t address_bytes = Bytes::gib(16).count();
  // Each direction has its own.
  double link_bytes_per_second = HUGE_VAL;
  std::chrono::microseconds latency{0};
  // One operation in eight is later still, by up to this.
  std::chrono::microseconds jitter{200};
  // Fills memory that is new, freed or about to be copied to with NaNs.
  bool poison = true;
};

class SimulatedGpu {
 public:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;
  struct Stream;
  struct Point;
  enum class Pinning { kNone, kWithinOne, kPartly };
  struct Copies {
    uint64_t bytes = 0;
    uint64_t most_queued = 0;  // at one moment
  };
  struct Counts {
    Copies up, down, within;
    uint64_t freed_bytes = 0;
    uint64_t peak_bytes = 0;
    uint64_t pinned_bytes = 0;  // now
  };

  explicit SimulatedGpu(const GpuModel& model);
  ~SimulatedGpu();

  // Null if the card is full. Using the address on the host is a segmentation fault.
  std::byte* allocate(uint64_t bytes);
  // It waits for nothing.
  void free(std::byte* address);
  // The halves of those two: the card's room, and addresses that have memory behind them.
  bool take(uint64_t bytes);
  void give_back(uint64_t bytes);
  std::byte* reserve(uint64_t bytes);
  void map(std::byte* address, uint64_t bytes);
  uint64_t unmap(std::byte* address);
  tier::DeviceMemory memory() const;
  bool owns(const void* address) const;
  // How a kernel sees device memory. A range that is not mapped throughout is a violation.
  std::byte* view(const void* address, uint64_t bytes);

  Stream* create_stream();
  void destroy_stream(Stream* stream);
  // `work` runs on the stream's thread at the end of `duration`, and is told when that began.
  void launch(Stream* stream, Seconds duration, std::function<void(Clock::time_point)> work = {});
  void copy(Stream* stream, tier::Direction direction, void* to, const void* from, uint64_t bytes);
  // The same for host memory that need not be pinned.
  void copy_unchecked(Stream* stream, tier::Direction direction, void* to, const void* from,
                      uint64_t bytes);
  void copy_rows(Stream* stream, const tier::Rows& rows);
  std::shared_ptr<Point> record(Stream* stream);
  void wait(Stream* stream, std::shared_ptr<Point> point);
  void synchronize(const Point& point);
  bool has_reached(const Point& point) const;
  void finish(Stream* stream) { synchronize(*record(stream)); }
  void finish_all();
  bool has_work() const;

  // Host memory that copies may use.
  void pin(std::span<std::byte> host);
  // Returns how many bytes that was.
  uint64_t unpin(const void* host);
  Pinning pinning_of(const void* host, uint64_t bytes) const;

  void set_link_rate(double bytes_per_second) { link_bytes_per_second_ = bytes_per_second; }
  // After this many more calls of `healthy` the card fails for good, and does no more work.
  void fail_after(int64_t calls) { calls_left_ = calls; }
  bool healthy() { return calls_left_.fetch_sub(1) > 0; }

  void violate(const std::string& rule);
  // One line for each broken rule since the last call.
  std::string take_violations();
  Counts counts() const;

 private:
  struct Operation {
    Clock::time_point enqueued;
    Seconds duration{};
    std::function<void()> begin;
    std::function<void(Clock::time_point)> end;
    std::shared_ptr<Point> awaits;
    std::shared_ptr<Point> reaches;
  };

  void enqueue(Stream* stream, Operation operation);
  void run(Stream& stream);
  std::byte* backing_of(const void* address) const;
  void poison(std::byte* memory, uint64_t bytes) const;

  const GpuModel model_;
  std::byte* addresses_;
  std::byte* backing_;
  std::atomic<double> link_bytes_per_second_ = model_.link_bytes_per_second;
  std::atomic<int64_t> calls_left_ = INT64_MAX;

  mutable std::mutex mutex_;
  std::condition_variable reached_;
  std::mt19937_64 random_;
  std::map<const std::byte*, uint64_t> allocations_;
  std::map<const std::byte*, uint64_t> pinned_;
  uint64_t next_offset_ = 0;
  std::atomic<uint64_t> used_bytes_ = 0;
  Counts counts_;
  std::array<uint64_t, 3> queued_copies_{};  // by direction
  std::list<Stream> streams_;
  Stream* default_stream_ = nullptr;  // the one that a null handle names
  std::string violations_;
};

struct SimulatedGpu::Stream {
  std::deque<Operation> operations;
  std::condition_variable has_work;
  bool idle = true;
  bool stopping = false;
  std::thread thread;  // from its first work on, since LibTorch makes streams by the dozen
};

}  // namespace spillway::testing
