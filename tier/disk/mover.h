// Moves chunks between their frames and their backings on its own thread, with checksums.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "core/mutex.h"
#include "io/queue.h"
#include "tier/disk/source_read.h"

namespace spillway::tier {

struct Chunk;

// In order of urgency.
enum class Lane : uint8_t { kDemand, kPrefetch, kWriteBack };
inline constexpr size_t kLanes = 3;

struct Transfer {
  Chunk* chunk = nullptr;  // only handed back
  Lane lane = Lane::kDemand;
  Backing backing;  // its checksum is what a read must match, and what a write turned out to have
  std::span<std::byte> memory;
  bool summed_elsewhere = false;  // so the mover neither makes nor checks the checksum
  std::function<void()> prepare;  // runs on the mover's thread before the request is made
  absl::Status status;
  int attempts = 0;
  std::chrono::steady_clock::time_point started;
};

// The most urgent lane that has work. A lane with nothing in flight goes first, so none starves.
std::optional<Lane> next_lane(const std::array<size_t, kLanes>& waiting,
                              const std::array<size_t, kLanes>& in_flight);

class Mover {
 public:
  // Called on the mover's thread with transfers that have ended, well or not.
  using Finished = std::function<void(std::span<const Transfer>)>;

  // How many calls of `abandon_overdue` a request may outlast.
  static constexpr int kPatience = 4;

  Mover(std::unique_ptr<io::Queue> queue, int depth, Finished finished);
  // Waits for what is in flight, and forgets what has not started.
  ~Mover();
  absl::Status launch();
  // Begins the destructor's work, and says whether that has ended in time.
  bool stop(std::chrono::milliseconds timeout);

  void start(Transfer transfer);
  void add_file(io::FileRef file);
  // For the queue to register before its next request. It waits until the queue has let go of the
  // memory before, so the caller must hold no lock that `Finished` takes.
  void set_memory(std::span<std::byte> memory);

  // Call it at intervals. Once a request is overdue it returns every transfer that has not ended,
  // and those are never `Finished`. Counting calls, and not time, lets a process be suspended.
  std::vector<Transfer> abandon_overdue();
  // Whether the kernel still has the memory of an abandoned transfer.
  bool stalled() const { return abandoned_ > 0; }
  Backing last_stalled() const;

 private:
  // What other threads may know of an active transfer.
  struct Flight {
    Chunk* chunk = nullptr;
    Lane lane = Lane::kDemand;
    Backing backing;
    int age = 0;
  };

  void run();
  bool take_waiting();
  void adopt_changes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void submit_taken();
  io::Request request_for(uint64_t tag);
  bool land(uint64_t tag);
  uint64_t finish(const io::Completion& completion);

  const std::unique_ptr<io::Queue> queue_;
  const Finished finished_;

  mutable Mutex mutex_{LockLevel::kMover};
  CondVar changed_;
  std::array<std::deque<Transfer>, kLanes> waiting_ ABSL_GUARDED_BY(mutex_);
  std::vector<Flight> flights_ ABSL_GUARDED_BY(mutex_);  // by tag; no chunk if free or abandoned
  std::vector<io::FileRef> new_files_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::span<std::byte>> new_memory_ ABSL_GUARDED_BY(mutex_);
  bool awake_ ABSL_GUARDED_BY(mutex_) = true;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<size_t> abandoned_ = 0;
  Backing last_stalled_ ABSL_GUARDED_BY(mutex_);

  // The thread's own. A request's tag is its index in `active_`.
  std::vector<Transfer> active_;
  std::vector<SourceRead> source_reads_;
  io::BlockBuffers source_blocks_;
  std::vector<uint64_t> free_tags_;
  std::vector<uint64_t> taken_;
  std::vector<io::Request> requests_;
  std::vector<Transfer> ended_;
  std::array<size_t, kLanes> in_flight_{};
  std::span<std::byte> unregistered_;

  std::thread thread_;
};

}  // namespace spillway::tier
