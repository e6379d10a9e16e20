// Moves chunks between frames and spill slots on its own thread, with checksums.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "core/mutex.h"
#include "io/queue.h"
#include "io/spill_space.h"
#include "tier/chunk.h"

namespace spillway::tier {

// In order of urgency.
enum class Lane : uint8_t { kDemand, kPrefetch, kWriteBack };
inline constexpr size_t kLanes = 3;

struct Transfer {
  Chunk* chunk = nullptr;  // only handed back
  Lane lane = Lane::kDemand;
  io::Slot slot;
  std::span<std::byte> memory;
  uint64_t checksum = 0;          // what a read must match, and what a write turned out to have
  bool summed_elsewhere = false;  // so the mover neither makes nor checks it
  absl::Status status;
  int attempts = 0;
};

// The most urgent lane that has work. A lane with nothing in flight goes first, so none starves.
std::optional<Lane> next_lane(const std::array<size_t, kLanes>& waiting,
                              const std::array<size_t, kLanes>& in_flight);

class Mover {
 public:
  // Called on the mover's thread with transfers that have ended, well or not.
  using Finished = std::function<void(std::span<const Transfer>)>;

  // `arena` is registered with the queue, so it is empty if pages may be released.
  Mover(std::unique_ptr<io::Queue> queue, int depth, std::span<std::byte> arena,
        uint64_t slot_bytes, Finished finished);
  // Waits for what is in flight, and forgets what has not started.
  ~Mover();

  void start(Transfer transfer);

 private:
  void run();
  bool take_waiting();
  void submit_taken();
  uint64_t finish(const io::Completion& completion);

  const std::unique_ptr<io::Queue> queue_;
  const std::span<std::byte> arena_;
  const uint64_t slot_bytes_;
  const Finished finished_;

  Mutex mutex_;
  std::array<std::deque<Transfer>, kLanes> waiting_ ABSL_GUARDED_BY(mutex_);
  bool awake_ ABSL_GUARDED_BY(mutex_) = true;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  // The thread's own. A request's tag is its index in `active_`.
  std::vector<Transfer> active_;
  std::vector<uint64_t> free_tags_;
  std::vector<uint64_t> taken_;
  std::vector<io::Request> requests_;
  std::vector<Transfer> ended_;
  std::array<size_t, kLanes> in_flight_{};
  bool registered_ = false;

  std::thread thread_;
};

}  // namespace spillway::tier
