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
      source_reads_(depth),
      source_blocks_(depth),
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

Backing Mover::last_stalled() const {
  const MutexLock lock(mutex_);
  return last_stalled_;
}

std::vector<Transfer> Mover::abandon_overdue() {
  const MutexLock lock(mutex_);
  bool stalled = abandoned_ > 0;
  for (Flight& flight : flights_) {
    if (flight.chunk == nullptr || ++flight.age <= kPatience) continue;
    stalled = true;
    last_stalled_ = flight.backing;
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
    for (uint64_t summed_bytes = 0; next < completions.size() && summed_bytes < kBatchBytes;) {
      summed_bytes += finish(completions[next++]);
    }
    if (!ended_.empty()) finished_(ended_);
    ended_.clear();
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
    source_reads_[taken_.back()].begin();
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
  const auto uses_slot = [this](uint64_t tag) { return !active_[tag].backing.runs; };
  if (!unregistered_.empty() && std::ranges::any_of(taken_, uses_slot))
    queue_->register_memory(std::exchange(unregistered_, {}));

  // Reads go out first, so that the drive works while the writes are hashed.
  for (const io::Op op : {io::Op::kRead, io::Op::kWrite}) {
    requests_.clear();
    for (const uint64_t tag : taken_) {
      if ((active_[tag].lane == Lane::kWriteBack) != (op == io::Op::kWrite)) continue;
      requests_.push_back(request_for(tag));
    }
    if (!requests_.empty()) queue_->submit(requests_);
  }
  taken_.clear();
}

io::Request Mover::request_for(uint64_t tag) {
  Transfer& transfer = active_[tag];
  if (transfer.prepare) std::exchange(transfer.prepare, {})();
  if (transfer.backing.runs) {
    io::Request request = source_reads_[tag].next_request(transfer.backing, source_blocks_[tag]);
    request.tag = tag;
    return request;
  }
  const bool writes = transfer.lane == Lane::kWriteBack;
  if (writes && !transfer.summed_elsewhere) transfer.backing.checksum = checksum(transfer.memory);
  return {writes ? io::Op::kWrite : io::Op::kRead, transfer.backing.file,
          transfer.backing.offset_bytes, transfer.memory, tag};
}

// False if the transfer was abandoned.
bool Mover::land(uint64_t tag) {
  const MutexLock lock(mutex_);
  if (std::exchange(flights_[tag], {}).chunk != nullptr) return true;
  --abandoned_;
  return false;
}

// Returns the bytes that it summed.
uint64_t Mover::finish(const io::Completion& completion) {
  SourceRead& source = source_reads_[completion.tag];
  if (const Transfer& own = active_[completion.tag];
      own.backing.runs && completion.status.ok() && !source.take(own.backing, own.memory)) {
    taken_.push_back(completion.tag);
    return io::kMostUnalignedBytes;
  }
  Transfer transfer = std::move(active_[completion.tag]);
  free_tags_.push_back(completion.tag);
  --in_flight_[static_cast<size_t>(transfer.lane)];
  if (!land(completion.tag)) return 0;

  transfer.status = completion.status;
  const bool checked =
      transfer.status.ok() && transfer.lane != Lane::kWriteBack && !transfer.summed_elsewhere;
  const uint64_t summed_bytes = checked ? transfer.memory.size() : 0;
  if (transfer.backing.runs) {
    transfer.status = source.finish(transfer.backing, completion.status);
  } else if (checked && checksum(transfer.memory) != transfer.backing.checksum) {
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
