#include "tier/host/chunk_cache.h"

#include <absl/strings/str_cat.h>

#include <algorithm>

#include "core/checksum.h"
#include "core/sizes.h"
#include "core/status.h"
#include "core/stopwatch.h"

namespace spillway::tier {
namespace {

// Nobody is using it, or is about to.
bool is_idle(const Chunk& chunk) {
  return chunk.pins == 0 && !chunk.claimed && !chunk.filling && !in_flight(chunk.state);
}

}  // namespace

ChunkCache::ChunkCache(const Settings& settings, std::span<std::byte> arena,
                       std::unique_ptr<io::SpillSpace> disk, std::unique_ptr<io::Queue> queue,
                       TraceLog* trace)
    : settings_(settings),
      disk_(std::move(disk)),
      frames_(arena, settings.chunk_bytes, settings.elastic()),
      residency_(frames_, *disk_, mover_, settings, trace),
      mover_(std::move(queue), settings.queue_depth, [this](std::span<const Transfer> transfers) {
        const MutexLock lock(mutex_);
        for (const Transfer& transfer : transfers) residency_.finish(transfer);
        settle();
      }) {
  residency_.set_thresholds(settings.config.thresholds);
}

void ChunkCache::add(std::span<Chunk> chunks) {
  const MutexLock lock(mutex_);
  ++last_serial_;
  for (Chunk& chunk : chunks) {
    chunk.serial = last_serial_;
    ++ledger_.existing[chunk.role];
    if (chunk.spare) ++ledger_.spare[chunk.role];
    if (!chunk.needs_slot()) ++ledger_.in_place[chunk.role];
  }
}

void ChunkCache::remove(std::span<Chunk> chunks) {
  const MutexLock lock(mutex_);
  // The claim stops new transfers, and the count tells whoever needs room that some is coming.
  for (Chunk& chunk : chunks) residency_.change(chunk, [&] { chunk.claimed = true; });
  ++brief_requests_;
  double unseen = 0;
  for (Chunk& chunk : chunks) {
    while (in_flight(chunk.state) || chunk.filling) wait(unseen);
    --ledger_.existing[chunk.role];
    if (chunk.spare) --ledger_.spare[chunk.role];
    if (!chunk.needs_slot()) --ledger_.in_place[chunk.role];
    residency_.forget(chunk);
  }
  --brief_requests_;
  settle();
}

void ChunkCache::begin_turn(double& seconds) {
  for (const uint64_t ticket = next_ticket_++; turn_ != ticket;) wait(seconds);
}

void ChunkCache::end_turn() {
  draining_ = false;
  ++turn_;
  settle();
}

// Nothing once that many frames are free.
std::optional<ChunkCache::Verdict> ChunkCache::lack_of_room(uint64_t frames) {
  // The kernel may yet write into the frame of an abandoned read, so no frame changes hands.
  if (mover_.stalled()) return Verdict::kDriveFailed;
  if (residency_.make_room(frames)) return std::nullopt;
  if (residency_.transferring() || brief_requests_ > 0) return Verdict::kWait;
  return residency_.write_error().ok() ? Verdict::kBlockedByLeases : Verdict::kDriveFailed;
}

absl::Status ChunkCache::overdue_error() const {
  return absl::DeadlineExceededError(
      absl::StrCat("a request has had no answer for ",
                   std::chrono::duration<double>(settings_.config.io_timeout).count(),
                   " s; check the drive, or raise io_timeout"));
}

// The stall may have ended since the verdict.
absl::Status ChunkCache::drive_error() const {
  if (!residency_.write_error().ok()) return residency_.write_error();
  return annotate(overdue_error(), "cannot use " + residency_.place_of(mover_.last_stalled()));
}

ChunkCache::Verdict ChunkCache::verdict_on(FrameUse obstacle) {
  if (obstacle == FrameUse::kHeld) return Verdict::kBlockedByLeases;
  if (obstacle != FrameUse::kBusy) return Verdict::kPlaced;
  draining_ = true;
  return Verdict::kWait;
}

absl::StatusOr<std::optional<Refusal>> ChunkCache::pin(const PinRequest& request, Stalls& stalls) {
  const MutexLock lock(mutex_);
  if (!is_reserved(request)) SPILLWAY_RETURN_IF_ERROR(reserve_under(residency_.thresholds()));
  for (const auto& [chunk, access] : request.needs) residency_.count_use(*chunk, access);
  auto refusal = admit(request, stalls);
  if (!refusal.ok() || *refusal) return refusal;

  for (const auto& [chunk, access] : request.needs) {
    while (true) {
      if (chunk->state == ChunkState::kUnchecked) {
        check(*chunk);
      } else if (chunk->state == ChunkState::kReading || chunk->state == ChunkState::kChecking ||
                 (chunk->state == ChunkState::kWriting && access != Access::kRead)) {
        wait(stalls.disk_seconds);
      } else {
        break;
      }
    }
    if (chunk->state == ChunkState::kFailed) {
      absl::Status error = residency_.read_error(*chunk);
      release_pins(request);
      return error;
    }
  }
  for (const auto& [chunk, access] : request.needs) {
    if (access != Access::kRead) residency_.apply(*chunk, ChunkEvent::kModify);
  }
  return std::nullopt;
}

// The chunk is pinned, so its bytes stay while the mutex is let go.
void ChunkCache::check(Chunk& chunk) {
  residency_.apply(chunk, ChunkEvent::kCheck);
  const std::span<const std::byte> memory = frames_.memory_of(chunk);
  mutex_.unlock();
  const uint64_t sum = checksum(memory);
  mutex_.lock();
  residency_.finish_check(chunk, sum == chunk.backing->checksum);
  if (chunk.pins > 1) changed_.notify_all();
}

bool ChunkCache::share(std::span<const Chunk> sources, std::span<Chunk> targets) {
  const MutexLock lock(mutex_);
  if (!std::ranges::equal(sources, targets, [](const Chunk& source, const Chunk& target) {
        const bool empty = source.state == ChunkState::kEmpty && is_idle(source);
        return (empty || valid_on_disk(source.state)) && source.bytes == target.bytes &&
               is_idle(target);
      })) {
    return false;
  }
  for (size_t i = 0; i < sources.size(); ++i) {
    residency_.forget(targets[i]);
    if (sources[i].state != ChunkState::kEmpty) residency_.share(sources[i], targets[i]);
  }
  settle();
  return true;
}

std::shared_ptr<const SourceRuns> ChunkCache::runs_of(const Chunk& chunk) const {
  const MutexLock lock(mutex_);
  return chunk.backing ? chunk.backing->runs : nullptr;
}

bool ChunkCache::edit_runs(Chunk& chunk, absl::FunctionRef<void(SourceRuns&)> edit) {
  const MutexLock lock(mutex_);
  const bool is_as_loaded =
      chunk.state == ChunkState::kEmpty || (chunk.backing && chunk.backing->runs);
  if (!is_idle(chunk) || !is_as_loaded || chunk.keepers > 0) return false;
  SourceRuns runs = chunk.backing ? *chunk.backing->runs : SourceRuns();
  edit(runs);
  residency_.forget(chunk);
  if (!runs.empty()) residency_.back_with(chunk, std::move(runs));
  settle();
  return true;
}

void ChunkCache::discard(std::span<Chunk> chunks, Discard which) {
  const MutexLock lock(mutex_);
  for (Chunk& chunk : chunks) {
    if (is_idle(chunk) && (which == Discard::kAll || chunk.state == ChunkState::kOnDisk))
      residency_.forget(chunk);
  }
  settle();
}

bool ChunkCache::any_on_disk(std::span<const Chunk> chunks) const {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(chunks, [](const Chunk& chunk) {
    return valid_on_disk(chunk.state) || chunk.state == ChunkState::kWriting;
  });
}

void ChunkCache::seal(Chunk& chunk, uint64_t sum) {
  const MutexLock lock(mutex_);
  chunk.sealed_checksum = sum;
  residency_.apply(chunk, ChunkEvent::kSeal);
}

// Gives every chunk its frame and pins it, or says why not.
absl::StatusOr<std::optional<Refusal>> ChunkCache::admit(const PinRequest& request,
                                                         Stalls& stalls) {
  std::optional<std::chrono::steady_clock::time_point> deadline;
  while (true) {
    Verdict verdict = try_place(request, /*has_turn=*/false);
    const bool queued = verdict == Verdict::kNeedsTurn;
    if (queued) {
      begin_turn(stalls.host_seconds);
      claim(request, true);
      while ((verdict = try_place(request, /*has_turn=*/true)) == Verdict::kWait) {
        wait(stalls.host_seconds);
      }
    }
    if (verdict == Verdict::kPlaced) take_pins(request);
    if (queued) {
      if (verdict == Verdict::kPlaced) fill(request);
      claim(request, false);
      end_turn();
    }
    if (verdict == Verdict::kPlaced) return std::nullopt;
    if (verdict == Verdict::kDriveFailed) return drive_error();

    if (!deadline) deadline = std::chrono::steady_clock::now() + settings_.lease_patience;
    const Stopwatch waited;
    if (!wait_for_other_leases(request, *deadline)) return demand_of(request);
    stalls.host_seconds += waited.seconds();
  }
}

ChunkCache::Verdict ChunkCache::try_place(const PinRequest& request, bool has_turn) {
  const bool held = is_held(request.tenure);
  if (held) {
    const Refusal demand = demand_of(request);
    const uint64_t needed = demand.total_chunks();
    demand_.frames = std::max(demand_.frames, needed);
    if (needed > frames_.size() + withdrawn_) return Verdict::kBlockedByLeases;
    if (request.tenure == Tenure::kHeld) most_held_ = std::max(most_held_, without_scratch(demand));
  }
  const uint64_t absent = std::ranges::count_if(
      request.needs, [](const auto& need) { return need.chunk->frame == kNoFrame; });
  if (!has_turn) {
    const auto is_filling = [](const auto& need) { return need.chunk->filling; };
    const bool in_place = absent == 0 && std::ranges::none_of(request.needs, is_filling) &&
                          std::ranges::all_of(request.runs, FrameTable::adjacent);
    return in_place && (held || !draining_) ? Verdict::kPlaced : Verdict::kNeedsTurn;
  }

  if (const std::optional<Verdict> lack = lack_of_room(absent)) return *lack;
  if (const Verdict verdict = verdict_on(frames_.arrange(request.runs));
      verdict != Verdict::kPlaced) {
    return verdict;
  }
  for (const auto& need : request.needs) {
    if (need.chunk->frame == kNoFrame) frames_.assign(*need.chunk);
  }
  return Verdict::kPlaced;
}

// A frame's old bytes may have to be moved out before its new ones come in.
void ChunkCache::fill(const PinRequest& request) {
  std::vector<Chunk*> absent;
  for (const auto& need : request.needs) {
    const ChunkState state = need.chunk->state;
    if (state == ChunkState::kEmpty || state == ChunkState::kOnDisk) absent.push_back(need.chunk);
  }
  run_frame_jobs(absent);
  for (const auto& [chunk, access] : request.needs) {
    if (chunk->state == ChunkState::kEmpty || chunk->state == ChunkState::kOnDisk)
      residency_.fill(*chunk, access, /*untrusted=*/is_held(request.tenure));
  }
  run_frame_jobs(std::move(absent));
}

// No other frame changes hands meanwhile, since that takes the turn or a moment without one.
void ChunkCache::run_frame_jobs(std::vector<Chunk*> filled) {
  const std::vector<FrameJob> jobs = frames_.take_jobs();
  if (jobs.empty()) return;
  std::ranges::copy(frames_.take_moved(), std::back_inserter(filled));
  for (Chunk* chunk : filled) residency_.change(*chunk, [&] { chunk->filling = true; });
  mutex_.unlock();
  for (const FrameJob& job : jobs) job();
  mutex_.lock();
  for (Chunk* chunk : filled) residency_.change(*chunk, [&] { chunk->filling = false; });
}

Refusal ChunkCache::demand_of(const PinRequest& request) const {
  const Thresholds& thresholds = residency_.thresholds();
  Refusal demand{.held_chunks = sum_for(Tier::kDisk, thresholds, held_chunks_),
                 .host_only_chunks = ledger_.host_only(thresholds),
                 .withdrawn_chunks = withdrawn_};
  for (const auto& need : request.needs) {
    if (thresholds.lowest_tier[need.chunk->role] != Tier::kDisk || need.chunk->keepers > 0)
      continue;
    ++demand.wanted_chunks;
    if (need.chunk->held_pins > 0) --demand.held_chunks;
  }
  return demand;
}

uint64_t ChunkCache::without_scratch(const Refusal& demand) const {
  return demand.wanted_chunks + demand.held_chunks -
         sum_for(Tier::kDisk, residency_.thresholds(), scratch_chunks_);
}

void ChunkCache::claim(const PinRequest& request, bool claimed) {
  for (const auto& need : request.needs) {
    residency_.change(*need.chunk, [&] { need.chunk->claimed = claimed; });
  }
}

// False if waiting cannot help, or has not helped in time.
bool ChunkCache::wait_for_other_leases(const PinRequest& request,
                                       std::chrono::steady_clock::time_point deadline) {
  const Refusal demand = demand_of(request);
  if (demand.wanted_chunks + demand.host_only_chunks + kWorkingChunks > frames_.size()) {
    return false;
  }
  blocked_.insert(request.thread);
  bool someone_runs = false;
  for (const auto& [thread, leases] : holders_) someone_runs |= !blocked_.contains(thread);
  bool in_time = someone_runs;
  while (in_time && blocked_.contains(request.thread)) {
    in_time = changed_.wait_until(mutex_, deadline);
  }
  blocked_.erase(request.thread);
  return in_time;
}

void ChunkCache::take_pins(const PinRequest& request) {
  const bool held = is_held(request.tenure);
  ++(held ? holders_[request.thread] : brief_requests_);
  for (const auto& need : request.needs) {
    Chunk& chunk = *need.chunk;
    residency_.change(chunk, [&] { ++chunk.pins; });
    chunk.prefetched = chunk.leaving = false;
    if (held && chunk.held_pins++ == 0 && chunk.keepers == 0) ++held_chunks_[chunk.role];
    if (request.tenure == Tenure::kScratch) ++scratch_chunks_[chunk.role];
  }
}

void ChunkCache::unpin(const PinRequest& request) {
  const MutexLock lock(mutex_);
  release_pins(request);
}

void ChunkCache::release_pins(const PinRequest& request) {
  const bool held = is_held(request.tenure);
  if (held) {
    if (--holders_[request.thread] == 0) holders_.erase(request.thread);
    blocked_.clear();
  } else {
    --brief_requests_;
  }
  for (const auto& need : request.needs) {
    Chunk& chunk = *need.chunk;
    residency_.change(chunk, [&] { --chunk.pins; });
    if (held && --chunk.held_pins == 0 && chunk.keepers == 0) --held_chunks_[chunk.role];
    if (request.tenure == Tenure::kScratch) --scratch_chunks_[chunk.role];
    if (chunk.pins == 0 && chunk.state == ChunkState::kFailed) residency_.drop(chunk);
  }
  settle();
}

void ChunkCache::wait(double& seconds) {
  const Stopwatch waited;
  changed_.wait_until(mutex_, next_watch_);
  seconds += waited.seconds();
  watch_drive();
}

void ChunkCache::await_transfers() {
  const MutexLock lock(mutex_);
  double unseen = 0;
  while (residency_.transferring() && !mover_.stalled()) wait(unseen);
}

// Those who wait keep the time, since the mover's own thread may be what is stuck.
void ChunkCache::watch_drive() {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_watch_) return;
  next_watch_ = now + std::chrono::nanoseconds(settings_.config.io_timeout) / Mover::kPatience;
  std::vector<Transfer> abandoned = mover_.abandon_overdue();
  for (Transfer& transfer : abandoned) {
    transfer.status = overdue_error();
    residency_.finish(transfer);
  }
  if (!abandoned.empty()) settle();
}

// Not every chunk has a frame.
bool ChunkCache::crowded() const {
  uint64_t existing = 0;
  uint64_t places = disk_->reserved_slots();
  for (const Role role : kRoles) {
    existing += ledger_.existing[role];
    places += ledger_.in_place[role];
  }
  return existing > frames_.size() && places > 0;
}

// Called after anything that may let background work or a waiter go on.
void ChunkCache::settle() {
  if (!draining_ && !mover_.stalled())
    residency_.pump(/*may_prefetch=*/turn_ == next_ticket_, crowded());
  changed_.notify_all();
}

void ChunkCache::set_now(Tick now) {
  const MutexLock lock(mutex_);
  residency_.set_now(now);
}

void ChunkCache::expect(std::span<Chunk> chunks, Tick next_use, bool (*only)(ChunkState)) {
  const MutexLock lock(mutex_);
  for (Chunk& chunk : chunks) {
    if (chunk.next_use == next_use || (only != nullptr && !only(chunk.state))) continue;
    residency_.change(chunk, [&] { chunk.next_use = next_use; });
    chunk.prefetched = false;
  }
}

uint64_t ChunkCache::prefetch(std::span<Chunk> chunks) {
  const MutexLock lock(mutex_);
  uint64_t wished_bytes = 0;
  for (Chunk& chunk : chunks) {
    residency_.wish(chunk);
    if (chunk.wished) wished_bytes += chunk.bytes;
  }
  if (wished_bytes > 0) settle();
  return wished_bytes;
}

void ChunkCache::note_tenant(Chunk& chunk, uint64_t tensor_bytes) {
  const MutexLock lock(mutex_);
  if (tensor_bytes >= chunk.smallest_tensor_bytes) return;
  residency_.change(chunk, [&] { chunk.smallest_tensor_bytes = tensor_bytes; });
}

// Wishes that wait while the drive is idle have backed off, and are in nobody's way.
bool ChunkCache::drive_has_room(uint64_t own_chunks) {
  const MutexLock lock(mutex_);
  watch_drive();
  return !residency_.transferring() || mover_.stalled() || residency_.drive_has_room(own_chunks);
}

bool ChunkCache::spilling() const {
  const MutexLock lock(mutex_);
  return crowded();
}

Thresholds ChunkCache::thresholds() const {
  const MutexLock lock(mutex_);
  return residency_.thresholds();
}

absl::Status ChunkCache::set_thresholds(const Thresholds& thresholds) {
  SPILLWAY_RETURN_IF_ERROR(validate(thresholds));
  const MutexLock lock(mutex_);
  SPILLWAY_RETURN_IF_ERROR(reserve_under(thresholds));
  residency_.set_thresholds(thresholds);
  blocked_.clear();
  settle();
  return absl::OkStatus();
}

void ChunkCache::report(Stats& stats) const {
  const MutexLock lock(mutex_);
  residency_.report(stats);
  const uint64_t chunk = settings_.chunk_bytes;
  stats.disk.budget_bytes = disk_->budget_bytes().value_or(0);
  stats.host.budget_bytes = (frames_.size() + withdrawn_) * chunk;
  stats.host.used_bytes = (frames_.used() + withdrawn_) * chunk;
  stats.host.peak_bytes = std::min(frames_.peak_used() + withdrawn_, most_frames_) * chunk;
  stats.disk.used_bytes = disk_->reserved_slots() * chunk;
  stats.disk.peak_bytes = disk_->most_reserved_slots() * chunk;
  for (const Role role : kRoles) stats.in_place_bytes += ledger_.in_place[role] * chunk;
  stats.relocated_bytes = frames_.relocated_bytes();
}

uint64_t ChunkCache::bytes_in(Tier tier, std::span<const Chunk> chunks) const {
  const MutexLock lock(mutex_);
  uint64_t bytes = 0;
  for (const Chunk& chunk : chunks) {
    if ((tier == Tier::kHost ? valid_on_host : valid_on_disk)(chunk.state)) bytes += chunk.bytes;
  }
  return bytes;
}

}  // namespace spillway::tier
