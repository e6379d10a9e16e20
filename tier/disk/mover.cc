#include "tier/disk/mover.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/checksum.h"
#include "core/status.h"
#include "core/threads.h"
#include "spillway/types.h"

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

Mover::Mover(std::unique_ptr<io::Queue> queue, int depth, Finished finished)
    : queue_(std::move(queue)),
      finished_(std::move(finished)),
      flights_(depth),
      active_(depth),
      free_tags_(depth) {
  std::iota(free_tags_.begin(), free_tags_.end(), 0);
}

absl::Status Mover::launch() {
  SPILLWAY_ASSIGN_OR_RETURN(thread_, try_start_thread("spillway-io", [this] { run(); }));
  return absl::OkStatus();
}

Mover::~Mover() {
  if (!thread_.joinable()) return;
  stop({});
  thread_.join();
}

bool Mover::stop(std::chrono::milliseconds timeout) {
  if (!thread_.joinable()) return true;
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  const MutexLock lock(mutex_);
  stopping_ = true;
  queue_->wake();
  while (!stopped_ && abandoned_ == 0 && changed_.wait_until(mutex_, deadline)) continue;
  return stopped_;
}

void Mover::start(Transfer transfer) {
  const MutexLock lock(mutex_);
  waiting_[static_cast<size_t>(transfer.lane)].push_back(std::move(transfer));
  if (!std::exchange(awake_, true)) queue_->wake();
}

void Mover::add_file(io::FileRef file) {
  const MutexLock lock(mutex_);
  new_files_.push_back(file);
}

void Mover::set_memory(std::span<std::byte> memory) {
  const MutexLock lock(mutex_);
  new_memory_ = memory;
  queue_->wake();
  while (new_memory_) changed_.wait(mutex_);
}

std::vector<Transfer> Mover::abandon_overdue() {
  const MutexLock lock(mutex_);
  bool stalled = abandoned_ > 0;
  for (Flight& flight : flights_) {
    if (flight.chunk == nullptr || ++flight.age <= kPatience) continue;
    stalled = true;
    stalled_file_ = flight.backing.file;
  }
  std::vector<Transfer> unfinished;
  if (!stalled) return unfinished;
  for (Flight& flight : flights_) {
    if (flight.chunk == nullptr) continue;
    unfinished.push_back({std::exchange(flight.chunk, nullptr), flight.lane, flight.backing});
    ++abandoned_;
  }
  for (auto& waiting : waiting_) {
    std::ranges::move(waiting, std::back_inserter(unfinished));
    waiting.clear();
  }
  return unfinished;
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
  const MutexLock lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

// False when it is time to stop.
bool Mover::take_waiting() {
  const MutexLock lock(mutex_);
  if (stopping_) return free_tags_.size() < active_.size();
  adopt_changes();
  while (!free_tags_.empty()) {
    const auto lane =
        next_lane({waiting_[0].size(), waiting_[1].size(), waiting_[2].size()}, in_flight_);
    if (!lane) break;
    auto& waiting = waiting_[static_cast<size_t>(*lane)];
    taken_.push_back(free_tags_.back());
    free_tags_.pop_back();
    Transfer& transfer = active_[taken_.back()] = std::move(waiting.front());
    transfer.started = std::chrono::steady_clock::now();
    flights_[taken_.back()] = {transfer.chunk, transfer.lane, transfer.backing};
    waiting.pop_front();
    ++in_flight_[static_cast<size_t>(*lane)];
  }
  awake_ = false;
  return true;
}

void Mover::adopt_changes() {
  for (const io::FileRef file : new_files_) queue_->add_file(file);
  new_files_.clear();
  if (!new_memory_) return;
  queue_->register_memory({});
  unregistered_ = *std::exchange(new_memory_, std::nullopt);
  changed_.notify_all();
}

void Mover::submit_taken() {
  if (taken_.empty()) return;
  // Registering touches the whole arena, which is full anyway by the time anything spills.
  if (!unregistered_.empty()) queue_->register_memory(std::exchange(unregistered_, {}));

  // Reads go out first, so that the drive works while the writes are hashed.
  for (const io::Op op : {io::Op::kRead, io::Op::kWrite}) {
    requests_.clear();
    for (const uint64_t tag : taken_) {
      Transfer& transfer = active_[tag];
      if ((transfer.lane == Lane::kWriteBack) != (op == io::Op::kWrite)) continue;
      if (transfer.prepare) std::exchange(transfer.prepare, {})();
      if (op == io::Op::kWrite && !transfer.summed_elsewhere)
        transfer.backing.checksum = checksum(transfer.memory);
      requests_.push_back(
          {op, transfer.backing.file, transfer.backing.offset_bytes, transfer.memory, tag});
    }
    if (!requests_.empty()) queue_->submit(requests_);
  }
  taken_.clear();
}

// False if the transfer was abandoned.
bool Mover::land(uint64_t tag) {
  const MutexLock lock(mutex_);
  if (std::exchange(flights_[tag].chunk, nullptr) != nullptr) return true;
  --abandoned_;
  return false;
}

// Returns the bytes that it summed.
uint64_t Mover::finish(const io::Completion& completion) {
  Transfer transfer = std::move(active_[completion.tag]);
  free_tags_.push_back(completion.tag);
  --in_flight_[static_cast<size_t>(transfer.lane)];
  if (!land(completion.tag)) return 0;

  transfer.status = completion.status;
  const bool checked =
      transfer.status.ok() && transfer.lane != Lane::kWriteBack && !transfer.summed_elsewhere;
  const uint64_t summed_bytes = checked ? transfer.memory.size() : 0;
  if (checked && checksum(transfer.memory) != transfer.backing.checksum) {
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
