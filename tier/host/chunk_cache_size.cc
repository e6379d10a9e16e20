// The part of ChunkCache that decides how much each tier holds, and changes that.

#include <absl/strings/str_cat.h>

#include <algorithm>

#include "core/sizes.h"
#include "core/status.h"
#include "tier/host/chunk_cache.h"

namespace spillway::tier {

void ChunkCache::announce(Role role, uint64_t chunks) {
  const MutexLock lock(mutex_);
  ledger_.announced[role] = chunks;
}

absl::Status ChunkCache::reserve() {
  const MutexLock lock(mutex_);
  return reserve_under(residency_.thresholds());
}

bool ChunkCache::is_reserved(const PinRequest& request) const {
  return std::ranges::all_of(request.needs, [reserved = reserved_serial_](const auto& need) {
    return need.chunk->serial <= reserved;
  });
}

bool ChunkCache::lacks_reservation(const PinRequest& request) const {
  const MutexLock lock(mutex_);
  return !is_reserved(request);
}

bool ChunkCache::reserve_spare(uint64_t chunks, uint64_t free_bytes) {
  const MutexLock lock(mutex_);
  await_file_calls();
  const Thresholds thresholds = residency_.thresholds();
  const uint64_t slots = slots_needed(ledger_, thresholds, frames_.size()) + chunks;
  const uint64_t more_bytes = minus_or_zero(slots, disk_->reserved_slots()) * settings_.chunk_bytes;
  if (more_bytes > 0 && !disk_->budget_bytes() && disk_->free_bytes() < more_bytes + free_bytes)
    return false;
  return disk_->reserve(slots, std::bind_front(&ChunkCache::run_file_call, this)).ok() &&
         reserve_under(residency_.thresholds()).ok();
}

void ChunkCache::trim_spill_space(bool thoroughly) {
  const MutexLock lock(mutex_);
  await_file_calls();
  if (mover_.stalled()) return;  // it would wait for the requests that the drive has not answered
  disk_->shrink_to(slots_needed(ledger_, residency_.thresholds(), frames_.size()), thoroughly,
                   std::bind_front(&ChunkCache::run_file_call, this));
}

Census ChunkCache::census() const {
  const MutexLock lock(mutex_);
  return {ledger_.without_spare(), frames_.size(), residency_.thresholds(),
          residency_.drive_rates()};
}

uint64_t ChunkCache::least_frames(const Thresholds& thresholds) const {
  return ledger_.host_only(thresholds) + kWorkingChunks +
         sum_for(Tier::kDisk, thresholds, held_chunks_);
}

// A role that has been taken off the disk keeps the slots that it already had.
uint64_t ChunkCache::slots_needed(const Ledger& ledger, const Thresholds& thresholds,
                                  uint64_t frames) const {
  return ledger.slots_needed(frames, thresholds) +
         sum_for(Tier::kHost, thresholds, residency_.slots_taken());
}

// With that many frames, if not with those that it has.
absl::Status ChunkCache::reserve_under(const Thresholds& thresholds,
                                       std::optional<uint64_t> frames) {
  await_file_calls();
  const uint64_t chunk = settings_.chunk_bytes;
  const uint64_t usable = frames.value_or(frames_.size());
  const uint64_t fixed = least_frames(thresholds);
  if (fixed > usable) {
    const uint64_t budget = frames_.size() + withdrawn_;
    return absl::ResourceExhaustedError(
        absl::StrCat("lowest_tier keeps ", format_bytes(ledger_.host_only(thresholds) * chunk),
                     " off the disk and the host budget is ", format_bytes(budget * chunk),
                     "; let those roles spill, or set host_budget to ",
                     format_at_least((fixed + budget - usable) * chunk),
                     " or more with chunk_size at ", format_bytes(chunk)));
  }
  const uint64_t slots = slots_needed(ledger_, thresholds, usable);
  demand_ = {std::max(demand_.frames, fixed + withdrawn_),
             std::max(demand_.slots, slots_needed(ledger_.without_spare(), thresholds, usable))};
  if (slots <= disk_->reserved_slots()) {
    reserved_serial_ = last_serial_;
    return absl::OkStatus();
  }
  SPILLWAY_RETURN_IF_ERROR(
      disk_->reserve(slots, std::bind_front(&ChunkCache::run_file_call, this)));
  return reserve_under(thresholds, frames);  // other threads have gone on while the files grew
}

void ChunkCache::await_file_calls() {
  while (in_file_call_) changed_.wait(mutex_);
}

void ChunkCache::run_file_call(absl::FunctionRef<void()> call) {
  in_file_call_ = true;
  mutex_.unlock();
  call();
  mutex_.lock();
  in_file_call_ = false;
  changed_.notify_all();
}

void ChunkCache::count_keeper(Chunk& chunk, bool kept) {
  const int change = kept ? 1 : -1;
  residency_.change(chunk, [&] { chunk.keepers += change; });
  if (chunk.keepers != (kept ? 1 : 0)) return;
  ledger_.kept[chunk.role] += change;
  if (chunk.held_pins > 0) held_chunks_[chunk.role] -= change;
}

bool ChunkCache::count_writer(std::span<Chunk> chunks, int change) {
  const MutexLock lock(mutex_);
  bool needs_more = false;
  for (Chunk& chunk : chunks) {
    chunk.writers += change;
    if (chunk.writers != (change > 0 ? 1 : 0)) continue;
    ledger_.in_place[chunk.role] -= change;
    needs_more = change > 0;
  }
  return needs_more;
}

absl::Status ChunkCache::keep(std::span<Chunk> chunks, bool kept) {
  const MutexLock lock(mutex_);
  for (Chunk& chunk : chunks) count_keeper(chunk, kept);
  absl::Status status = kept ? reserve_under(residency_.thresholds()) : absl::OkStatus();
  if (!status.ok()) {
    for (Chunk& chunk : chunks) count_keeper(chunk, false);
  }
  blocked_.clear();
  settle();
  return status;
}

bool ChunkCache::cannot_write() const {
  const MutexLock lock(mutex_);
  return !residency_.write_error().ok();
}

absl::Status ChunkCache::spill_to(const std::filesystem::path& folder) {
  const MutexLock lock(mutex_);
  await_file_calls();
  const Ledger essential = ledger_.without_spare();
  uint64_t spare = 0;
  for (const Role role : kRoles) spare += ledger_.spare[role];
  const uint64_t slots =
      std::min(disk_->reserved_slots(), slots_needed(essential, residency_.thresholds(), 0) +
                                            std::min(spare, frames_.size()));
  SPILLWAY_ASSIGN_OR_RETURN(
      const io::FileRef file,
      disk_->move_to(folder, slots, std::bind_front(&ChunkCache::run_file_call, this)));
  mover_.add_file(file);
  residency_.forget_write_error();
  settle();
  return absl::OkStatus();
}

absl::Status ChunkCache::set_disk_budget(std::optional<uint64_t> bytes) {
  const MutexLock lock(mutex_);
  await_file_calls();
  return disk_->set_budget(bytes, slots_needed(ledger_, residency_.thresholds(), frames_.size()),
                           std::bind_front(&ChunkCache::run_file_call, this));
}

ChunkCache::Size ChunkCache::size() const {
  const MutexLock lock(mutex_);
  return {frames_.size(), least_frames(residency_.thresholds()), withdrawn_,
          frames_.elastic() ? std::optional(frames_.resident()) : std::nullopt};
}

absl::Status ChunkCache::resize(uint64_t frames) {
  const MutexLock lock(mutex_);
  double unseen = 0;
  begin_turn(unseen);
  absl::Status status;
  // Leases that need no turn may begin during a wait, so the target is found anew.
  while (frames_.elastic()) {
    const uint64_t target = std::max(frames, least_frames(residency_.thresholds()));
    const uint64_t lost = minus_or_zero(frames_.size(), target);
    if (lost > 0) status = reserve_under(residency_.thresholds(), target);
    if (!status.ok()) break;
    const std::optional<Verdict> lack = lack_of_room(lost);
    if (!lack) frames_.resize(target);
    if (lack == Verdict::kDriveFailed) status = drive_error();
    if (lack != Verdict::kWait) break;
    wait(unseen);
  }
  run_frame_jobs();
  blocked_.clear();
  end_turn();
  return status;
}

void ChunkCache::make_elastic(uint64_t arena_frames) {
  const MutexLock lock(mutex_);
  double unseen = 0;
  begin_turn(unseen);
  frames_.make_elastic();
  frames_.extend_to(arena_frames);
  most_frames_ = std::max(most_frames_, arena_frames);
  run_frame_jobs();
  end_turn();
}

absl::Status ChunkCache::confine(uint64_t withdrawn, uint64_t frames, bool unpinned,
                                 absl::FunctionRef<void()> then) {
  const MutexLock lock(mutex_);
  double unseen = 0;
  begin_turn(unseen);
  absl::Status status;
  for (; (status = reserve_under(residency_.thresholds(), frames)).ok(); wait(unseen)) {
    std::optional<Verdict> verdict = lack_of_room(minus_or_zero(frames_.size(), frames));
    if (!verdict && unpinned && !holders_.empty()) verdict = Verdict::kBlockedByLeases;
    if (!verdict && unpinned && brief_requests_ > 0) verdict = verdict_on(FrameUse::kBusy);
    if (!verdict) verdict = verdict_on(frames_.confine(static_cast<Frame>(withdrawn), frames));
    if (verdict == Verdict::kDriveFailed) status = drive_error();
    if (verdict == Verdict::kBlockedByLeases) {
      status = absl::FailedPreconditionError("leases are in the way; end them first");
    }
    if (verdict != Verdict::kWait) break;
  }
  if (status.ok()) {
    withdrawn_ = withdrawn;
    most_frames_ = std::max(most_frames_, withdrawn + frames);
    then();
  }
  run_frame_jobs();
  blocked_.clear();
  end_turn();
  return status;
}

Demand ChunkCache::take_demand() {
  const MutexLock lock(mutex_);
  return std::exchange(demand_, {});
}

uint64_t ChunkCache::take_most_held() {
  const MutexLock lock(mutex_);
  return std::max(std::exchange(most_held_, 0), without_scratch(demand_of({})));
}

bool ChunkCache::has_leases() const {
  const MutexLock lock(mutex_);
  return !holders_.empty();
}

uint64_t ChunkCache::frames_needed(uint64_t held_chunks) const {
  const MutexLock lock(mutex_);
  Refusal demand = demand_of({});
  demand.held_chunks = held_chunks;
  return demand.total_chunks();
}

}  // namespace spillway::tier
