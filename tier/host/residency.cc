#include "tier/host/residency.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/status.h"

namespace spillway::tier {

Residency::Residency(FrameTable& frames, io::SpillSpace& disk, Mover& mover,
                     const Settings& settings, TraceLog* trace)
    : frames_(frames),
      disk_(disk),
      mover_(mover),
      lane_depth_(std::max(1, settings.queue_depth * 3 / 4)),
      trace_(trace) {}

void Residency::set_thresholds(const Thresholds& thresholds) {
  thresholds_ = thresholds;
  spillable_ = {};
  last_resort_ = {};
  for (Chunk* chunk : frames_.owners()) {
    if (chunk != nullptr) change(*chunk, [] {});
  }
}

// Null for a chunk that may not leave now.
EvictionOrder<Chunk>* Residency::order_of(const Chunk& chunk) {
  if (!valid_on_host(chunk.state) || in_flight(chunk.state) || chunk.pins > 0 || chunk.claimed ||
      chunk.filling || chunk.keepers > 0 || thresholds_.lowest_tier[chunk.role] != Tier::kDisk ||
      (needs_write(chunk.state) && !write_error_.ok())) {
    return nullptr;
  }
  return chunk.smallest_tensor_bytes < thresholds_.min_spill_size.count() ? &last_resort_
                                                                          : &spillable_;
}

void Residency::apply(Chunk& chunk, ChunkEvent event) {
  const ChunkState next = after(chunk.state, event).value();
  if (next == chunk.state) return;
  const auto count = [&](uint64_t& bytes, bool (*valid)(ChunkState)) {
    if (valid(chunk.state)) bytes -= chunk.bytes;
    if (valid(next)) bytes += chunk.bytes;
  };
  count(host_bytes_[chunk.role], valid_on_host);
  count(disk_bytes_[chunk.role], valid_on_disk);
  change(chunk, [&] { chunk.state = next; });
  if (event == ChunkEvent::kModify && chunk.backing &&
      (chunk.backing.use_count() > 1 || chunk.backing->runs)) {
    set_backing(chunk, nullptr);
  }
}

// Small tensors stay, unless they leave no room to read ahead or to write behind.
Chunk* Residency::furthest() const {
  Chunk* const large = spillable_.furthest(now_);
  if (last_resort_.size() <= frames_.size() / 4 * 3) return large;
  Chunk* const small = last_resort_.furthest(now_);
  const bool sooner =
      large == nullptr || distance(large->next_use, now_) < distance(small->next_use, now_);
  return sooner ? small : large;
}

bool Residency::make_room(uint64_t count) {
  while (frames_.free() + writing_ < count) {
    Chunk* victim = furthest();
    if (victim == nullptr && !transferring()) victim = last_resort_.furthest(now_);
    if (victim == nullptr || lacks_slot(*victim)) break;
    evict(*victim);
  }
  return frames_.free() >= count;
}

bool Residency::lacks_slot(const Chunk& victim) const {
  const bool has_own = victim.backing && !disk_.is_retired(victim.backing->file);
  return needs_write(victim.state) && !has_own && !disk_.has_free_slot();
}

void Residency::set_backing(Chunk& chunk, BackingPtr backing) {
  const auto slots_of = [](const BackingPtr& each) { return each && !each->runs ? 1 : 0; };
  slots_taken_[chunk.role] += slots_of(backing) - slots_of(chunk.backing);
  chunk.backing = std::move(backing);
}

void Residency::share(const Chunk& source, Chunk& target) {
  set_backing(target, source.backing);
  apply(target, ChunkEvent::kShare);
}

void Residency::back_with(Chunk& chunk, SourceRuns runs) {
  auto backing = std::make_shared<Backing>();
  for (const SourceRun& run : runs) backing->bytes += run.range.elements * size_of(run.range.dtype);
  backing->runs = std::make_shared<const SourceRuns>(std::move(runs));
  set_backing(chunk, std::move(backing));
  apply(chunk, ChunkEvent::kShare);
}

std::string Residency::place_of(const Backing& backing) const {
  return backing.runs ? backing.runs->front().range.file->path() : disk_.folder(backing.file);
}

void Residency::evict(Chunk& chunk) {
  if (needs_write(chunk.state)) {
    chunk.leaving = true;
    transfer(chunk, Lane::kWriteBack);
  } else {
    drop(chunk);
  }
}

void Residency::fill(Chunk& chunk, Access access, bool untrusted) {
  forget_wish(chunk);
  if (access == Access::kOverwrite) {
    if (untrusted) frames_.zero(chunk);
    apply(chunk, ChunkEvent::kModify);
  } else if (chunk.state == ChunkState::kEmpty) {
    frames_.zero(chunk);
    apply(chunk, ChunkEvent::kZero);
  } else {
    transfer(chunk, Lane::kDemand);
  }
}

void Residency::finish_check(Chunk& chunk, bool intact) {
  intact ? apply(chunk, ChunkEvent::kSucceed) : transfer(chunk, Lane::kDemand);
}

void Residency::drop(Chunk& chunk) {
  if (chunk.state == ChunkState::kFailed) read_errors_.erase(&chunk);
  apply(chunk, ChunkEvent::kDrop);
  chunk.prefetched = false;
  frames_.release(chunk);
}

void Residency::forget(Chunk& chunk) {
  forget_wish(chunk);
  if (valid_on_host(chunk.state)) host_bytes_[chunk.role] -= chunk.bytes;
  if (valid_on_disk(chunk.state)) disk_bytes_[chunk.role] -= chunk.bytes;
  change(chunk, [&] { chunk.state = ChunkState::kEmpty; });
  chunk.prefetched = chunk.leaving = false;
  if (chunk.frame != kNoFrame) frames_.release(chunk);
  set_backing(chunk, nullptr);
}

void Residency::transfer(Chunk& chunk, Lane lane, std::function<void()> prepare) {
  if (lane == Lane::kWriteBack) {
    if (!chunk.backing || disk_.is_retired(chunk.backing->file))
      set_backing(chunk, take_backing(disk_, chunk.bytes));
    chunk.backing->checksum = chunk.sealed_checksum;
  }
  ++(lane == Lane::kWriteBack ? writing_ : reading_);
  // Optimizer state is checked by the thread that updates it, which brings it into that core's
  // cache.
  const bool summed_elsewhere = chunk.state == ChunkState::kSealed ||
                                (chunk.state == ChunkState::kOnDisk &&
                                 chunk.role == Role::kOptimizerState && !chunk.backing->runs);
  apply(chunk, ChunkEvent::kTransfer);
  mover_.start({&chunk, lane, *chunk.backing, frames_.memory_of(chunk), summed_elsewhere,
                std::move(prepare)});
}

void Residency::finish(const Transfer& transfer) {
  Chunk& chunk = *transfer.chunk;
  const bool write = transfer.lane == Lane::kWriteBack;
  const bool on_demand = transfer.lane == Lane::kDemand && !std::exchange(chunk.overtaken, false);
  --(write ? writing_ : reading_);
  if (transfer.status.ok()) {
    Traffic& traffic = disk_traffic_[chunk.role];
    (write ? traffic.bytes_in : traffic.bytes_out) += transfer.backing.bytes;
    const auto seconds = [](std::chrono::steady_clock::time_point time) {
      return std::chrono::duration<double>(time.time_since_epoch()).count();
    };
    // A source file may be on another drive.
    if (!transfer.backing.runs) {
      meter_.note(write, chunk.bytes, seconds(transfer.started),
                  seconds(std::chrono::steady_clock::now()), reading_ + writing_);
    }
    if (trace_ != nullptr) {
      const char* const read = on_demand ? "read on demand" : "read ahead";
      trace_->span(write ? "write" : read, to_string(chunk.role), transfer.started);
    }
    if (on_demand) demand_read_bytes_ += transfer.backing.bytes;
    if (write || !chunk.backing->checksum) chunk.backing->checksum = transfer.backing.checksum;
    apply(chunk, !write && transfer.summed_elsewhere ? ChunkEvent::kArrive : ChunkEvent::kSucceed);
    // Others may be further away by now, but evicting those instead would cost another write.
    if (write && chunk.leaving && order_of(chunk) != nullptr) drop(chunk);
    return;
  }

  apply(chunk, ChunkEvent::kFail);
  // The read of a source names its file itself, unless it never ended.
  absl::Status error =
      transfer.backing.runs && transfer.attempts > 0
          ? transfer.status
          : annotate(transfer.status, (write ? "cannot spill to " : "cannot read back from ") +
                                          place_of(transfer.backing));
  if (write) {
    // It may have begun before the spill space moved.
    if (disk_.is_retired(transfer.backing.file) || !write_error_.ok()) return;
    write_error_ = {error.code(), std::string(error.message()) +
                                      ". What was not written is still in memory, and a "
                                      "checkpoint on another drive rescues the run"};
    set_thresholds(thresholds_);  // takes the dirty chunks out of the ranking
  } else if (chunk.pins > 0) {
    read_errors_[&chunk] = std::move(error);
  } else {
    drop(chunk);  // whoever needs it will try again, and be told
  }
}

void Residency::forget_write_error() {
  write_error_ = absl::OkStatus();
  set_thresholds(thresholds_);
}

void Residency::count_use(Chunk& chunk, Access access) {
  // A wish that only waits for the drive was made in time, and no deeper prefetch would help it.
  if (chunk.state == ChunkState::kOnDisk)
    chunk.overtaken = chunk.wished && transferring() && !backed_off_;
  if (valid_on_host(chunk.state)) {
    ++host_hits_[chunk.role];
  } else if (valid_on_disk(chunk.state) && access != Access::kOverwrite) {
    ++disk_traffic_[chunk.role].hits;
  }
}

void Residency::wish(Chunk& chunk) {
  chunk.leaving = false;
  if (chunk.state == ChunkState::kOnDisk && !std::exchange(chunk.wished, true)) {
    wishes_.push_back(&chunk);
  }
}

void Residency::forget_wish(Chunk& chunk) {
  if (std::exchange(chunk.wished, false)) wishes_.erase(std::ranges::find(wishes_, &chunk));
}

// True if a wish is left waiting for a free frame.
bool Residency::prefetch() {
  const double spare = static_cast<double>(frames_.size()) * (1 - thresholds_.host.low);
  backed_off_ = false;
  while (!wishes_.empty() && reading_ < lane_depth_) {
    Chunk& chunk = *wishes_.front();
    const Chunk* rival = furthest();
    // It backs off if it could only push out something that is needed sooner.
    const bool has_rival = rival != nullptr && !rival->prefetched;
    const bool worthwhile =
        static_cast<double>(frames_.free()) > spare || writing_ > 0 ||
        (has_rival && distance(rival->next_use, now_) > distance(chunk.next_use, now_));
    if (chunk.state == ChunkState::kOnDisk && !chunk.claimed) {
      if (worthwhile) {
        if (frames_.free() == 0) return true;
        frames_.assign(chunk);
        chunk.prefetched = true;
        // The only job that this can leave is to touch a frame that was not resident.
        const std::vector<FrameJob> jobs = frames_.take_jobs();
        transfer(chunk, Lane::kPrefetch, jobs.empty() ? FrameJob() : jobs[0]);
      } else if (!has_rival || chunk.next_use >= now_) {
        backed_off_ = true;
        return false;  // its turn may yet come, unlike that of a wrong guess that is overdue
      }
    }
    chunk.wished = false;
    wishes_.pop_front();
  }
  return false;
}

void Residency::pump(bool may_prefetch, bool crowded) {
  const auto free_at = [&](double share) {
    return frames_.size() -
           static_cast<uint64_t>(std::floor(static_cast<double>(frames_.size()) * share));
  };
  for (bool freed = true; freed;) {
    const bool starved = may_prefetch && prefetch();
    if (!crowded) return;
    if (frames_.free() < free_at(thresholds_.host.high)) above_watermark_ = true;
    const uint64_t goal =
        std::max<uint64_t>(above_watermark_ ? free_at(thresholds_.host.low) : 0, starved ? 1 : 0);

    const uint64_t free_before = frames_.free();
    while (frames_.free() + writing_ < goal) {
      Chunk* victim = furthest();
      if (victim == nullptr || victim->prefetched || lacks_slot(*victim)) break;
      if (needs_write(victim->state) && writing_ >= lane_depth_) break;
      evict(*victim);
    }
    if (frames_.free() >= goal) above_watermark_ = false;
    freed = starved && frames_.free() > free_before;
  }
}

void Residency::report(Stats& stats) const {
  stats.host.bytes_by_role = host_bytes_;
  stats.disk.bytes_by_role = disk_bytes_;
  stats.disk.traffic_by_role = disk_traffic_;
  for (const Role role : kRoles) {
    const auto [hits, written_bytes, read_bytes] = disk_traffic_[role];
    stats.host.traffic_by_role[role] = {host_hits_[role], read_bytes, written_bytes};
    stats.disk_read_bytes += read_bytes;
    stats.disk_written_bytes += written_bytes;
  }
  stats.disk_refuses_writes = !write_error_.ok();
  stats.demand_read_bytes = demand_read_bytes_;
}

}  // namespace spillway::tier
