#include "tier/mover.h"

#include <numeric>
#include <utility>

#include "core/checksum.h"
#include "core/threads.h"

namespace spillway::tier {
namespace {

// A fault on the way (a bus, a cable, a busy device) is often gone on the next try.
constexpr int kAttempts = 3;
constexpr uint64_t kBatchBytes = Bytes::mib(2).count();

}  // namespace

std::optional<Lane> next_lane(const std::array<size_t, kLanes>& waiting,
                              const std::array<size_t, kLanes>& in_flight) {
  std::optional<Lane> urgent;
  for (size_t lane = 0; lane < kLanes; ++lane) {
    if (waiting[lane] == 0) continue;
    if (in_flight[lane] == 0) return static_cast<Lane>(lane);
    if (!urgent) urgent = static_cast<Lane>(lane);
  }
  return urgent;
}

Mover::Mover(std::unique_ptr<io::Queue> queue, int depth, std::span<std::byte> arena,
             uint64_t slot_bytes, Finished finished)
    : queue_(std::move(queue)),
      arena_(arena),
      slot_bytes_(slot_bytes),
      finished_(std::move(finished)),
      active_(depth),
      free_tags_(depth) {
  std::iota(free_tags_.begin(), free_tags_.end(), 0);
  thread_ = start_thread("spillway-io", [this] { run(); });
}

Mover::~Mover() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  queue_->wake();
  thread_.join();
}

void Mover::start(Transfer transfer) {
  const MutexLock lock(mutex_);
  waiting_[static_cast<size_t>(transfer.lane)].push_back(std::move(transfer));
  if (!std::exchange(awake_, true)) queue_->wake();
}

// Summing a batch of reads takes long enough for the drive to run dry, so what each one makes
// possible is started before the next is summed.
void Mover::run() {
  std::vector<io::Completion> completions;
  for (size_t next = 0; take_waiting();) {
    submit_taken();
    if (next == completions.size()) {
      completions.clear();
      next = 0;
      queue_->reap(completions);
    }
    {
      const MutexLock lock(mutex_);
      awake_ = true;
    }
    ended_.clear();
    for (uint64_t summed_bytes = 0; next < completions.size() && summed_bytes < kBatchBytes;) {
      summed_bytes += finish(completions[next++]);
    }
    if (!ended_.empty()) finished_(ended_);
  }
}

// False when it is time to stop.
bool Mover::take_waiting() {
  const MutexLock lock(mutex_);
  if (stopping_) return free_tags_.size() < active_.size();
  while (!free_tags_.empty()) {
    const auto lane =
        next_lane({waiting_[0].size(), waiting_[1].size(), waiting_[2].size()}, in_flight_);
    if (!lane) break;
    auto& waiting = waiting_[static_cast<size_t>(*lane)];
    taken_.push_back(free_tags_.back());
    free_tags_.pop_back();
    active_[taken_.back()] = std::move(waiting.front());
    waiting.pop_front();
    ++in_flight_[static_cast<size_t>(*lane)];
  }
  awake_ = false;
  return true;
}

void Mover::submit_taken() {
  if (taken_.empty()) return;
  // Registering touches the whole arena, which is full anyway by the time anything spills.
  if (!arena_.empty() && !std::exchange(registered_, true)) queue_->register_memory(arena_);

  // Reads go out first, so that the drive works while the writes are hashed.
  for (const io::Op op : {io::Op::kRead, io::Op::kWrite}) {
    requests_.clear();
    for (const uint64_t tag : taken_) {
      Transfer& transfer = active_[tag];
      if ((transfer.lane == Lane::kWriteBack) != (op == io::Op::kWrite)) continue;
      if (op == io::Op::kWrite && !transfer.summed_elsewhere)
        transfer.checksum = checksum(transfer.memory);
      requests_.push_back(
          {op, transfer.slot.file, transfer.slot.index * slot_bytes_, transfer.memory, tag});
    }
    if (!requests_.empty()) queue_->submit(requests_);
  }
  taken_.clear();
}

// Returns the bytes that it summed.
uint64_t Mover::finish(const io::Completion& completion) {
  Transfer transfer = std::move(active_[completion.tag]);
  free_tags_.push_back(completion.tag);
  --in_flight_[static_cast<size_t>(transfer.lane)];

  transfer.status = completion.status;
  const bool checked =
      transfer.status.ok() && transfer.lane != Lane::kWriteBack && !transfer.summed_elsewhere;
  const uint64_t summed_bytes = checked ? transfer.memory.size() : 0;
  if (checked && checksum(transfer.memory) != transfer.checksum) {
    transfer.status = absl::DataLossError(
        "a block fails its checksum, so the drive did not return what was written; "
        "check the drive, or set spill_dirs to another");
  }
  if (!transfer.status.ok() && ++transfer.attempts < kAttempts) {
    start(std::move(transfer));
  } else {
    ended_.push_back(std::move(transfer));
  }
  return summed_bytes;
}

}  // namespace spillway::tier
