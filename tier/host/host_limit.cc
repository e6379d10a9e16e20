#include "tier/host/host_limit.h"

#include <absl/strings/str_cat.h>

#include <algorithm>

#include "core/machine.h"
#include "core/page_heap.h"
#include "core/sizes.h"
#include "core/status.h"
#include "tier/host/refusal.h"

namespace spillway::tier {
namespace {

// Left free for what grows unannounced: code that is paged in, small blocks, a BLAS's scratch.
constexpr uint64_t kMarginBytes = Bytes::mib(48).count();
constexpr uint64_t kMarginShare = 32;
constexpr size_t kRememberedSteps = 32;
constexpr auto kWatchInterval = std::chrono::milliseconds(1);

void keep_idle_pages_within(uint64_t bytes) {
  if (PageHeap* const heap = process_heap) heap->keep_at_most(bytes);
}

}  // namespace

HostLimit::~HostLimit() {
  if (settings_.elastic()) keep_idle_pages_within(UINT64_MAX);
}

uint64_t HostLimit::limit_for(uint64_t bytes) {
  return divide_up((bytes + kMarginBytes) * kMarginShare, kMarginShare - 1);
}

uint64_t HostLimit::outside_bytes(const ChunkCache::Size& size) const {
  PageHeap* const heap = process_heap;
  const uint64_t idle = heap == nullptr ? 0 : heap->kept_bytes();
  return minus_or_zero(resident_bytes(),
                       idle + size.resident.value_or(size.frames) * settings_.chunk_bytes);
}

uint64_t HostLimit::bytes_beside(uint64_t outside_bytes) const {
  const uint64_t limit = settings_.host_limit_bytes;
  return minus_or_zero(limit, outside_bytes + kMarginBytes + limit / kMarginShare);
}

uint64_t HostLimit::frames_beside(uint64_t outside_bytes) const {
  return std::min(bytes_beside(outside_bytes) / settings_.chunk_bytes, budget_frames());
}

void HostLimit::note_held() { held_.back() = std::max(held_.back(), cache_.take_most_held()); }

absl::Status HostLimit::check_budget(uint64_t bytes) {
  const MutexLock lock(mutex_);
  note_held();
  const uint64_t held = std::max<uint64_t>(std::ranges::max(held_), 1);
  if (const uint64_t needed = cache_.frames_needed(held) * settings_.chunk_bytes; bytes < needed) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a host budget of ", format_bytes(bytes), " is too small for what the last steps have ",
        "leased at once; set host_budget to ", format_at_least(needed), " or more"));
  }
  return absl::OkStatus();
}

absl::Status HostLimit::check_pinned(uint64_t bytes) const {
  const uint64_t room = bytes_beside(outside_bytes(cache_.size()));
  if (!strict() || bytes <= room) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("a pinned host budget of ", format_bytes(bytes),
                                                   " would pass host_limit, which leaves ",
                                                   format_bytes(room), " for it"));
}

absl::Status HostLimit::check_process(uint64_t bytes) const {
  if (bytes_beside(bytes) > 0) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the process needs ", format_bytes(bytes),
                   " with the memory that is pinned for the GPU, and ", "host_limit is ",
                   format_bytes(settings_.host_limit_bytes), "; set host_limit to ",
                   format_at_least(limit_for(bytes)), " or more, or set a smaller host_budget"));
}

absl::Status HostLimit::set_budget(uint64_t bytes) {
  {
    const MutexLock lock(mutex_);
    const uint64_t frames = bytes / settings_.chunk_bytes;
    const ChunkCache::Size size = cache_.size();
    if (size.resident && (!settings_.elastic() || frames < size.frames)) {
      SPILLWAY_RETURN_IF_ERROR(cache_.resize(frames));
      if (cache_.size().frames > frames) {
        SPILLWAY_RETURN_IF_ERROR(cache_.resize(size.frames));
        return absl::FailedPreconditionError("leases are in the way; end them first");
      }
    }
    budget_bytes_ = bytes;
    has_budget_ = true;
  }
  make_way(0).IgnoreError();
  return absl::OkStatus();
}

absl::Status HostLimit::make_way(uint64_t coming_bytes) {
  if (!settings_.elastic()) return absl::OkStatus();
  const MutexLock lock(mutex_);
  const ChunkCache::Size size = cache_.size();
  if (!size.resident)
    return strict() ? check_process(resident_bytes() + coming_bytes) : absl::OkStatus();
  const uint64_t outside = outside_bytes(size) + coming_bytes;
  untaken_peak_ = std::max(untaken_peak_, outside);
  if (strict() && frames_beside(outside) < size.least) {
    const uint64_t own = size.least * settings_.chunk_bytes;
    return absl::ResourceExhaustedError(
        absl::StrCat("the process needs ", format_bytes(outside), " beside the ", format_bytes(own),
                     " that Spillway cannot give up, and host_limit is ",
                     format_bytes(settings_.host_limit_bytes), "; set host_limit to ",
                     format_at_least(limit_for(outside + own)),
                     " or more, or use a smaller batch or recompute"));
  }

  peaks_.back() = std::max(peaks_.back(), outside);
  const uint64_t peak = std::ranges::max(peaks_);
  const uint64_t frames = std::max(
      {size.least, frames_beside(peak), std::min(largest_need_frames_, frames_beside(outside))});
  const uint64_t claimed = std::max({*size.resident, size.least, largest_need_frames_});
  keep_idle_pages_within(minus_or_zero(bytes_beside(peak), claimed * settings_.chunk_bytes));
  const absl::Status status = frames == size.frames ? absl::OkStatus() : cache_.resize(frames);
  return strict() ? status : absl::OkStatus();
}

void HostLimit::watch() {
  if (!settings_.elastic()) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_watch_.load()) return;
  next_watch_ = now + kWatchInterval;
  make_way(0).IgnoreError();  // the next announced allocation is told
}

void HostLimit::end_step() {
  {
    const MutexLock lock(mutex_);
    note_held();
    held_.push_back(0);
    if (held_.size() > kRememberedSteps) held_.pop_front();
    // The first peak may be that of a model which has moved into the store since.
    if (++steps_ == 2 || peaks_.size() > kRememberedSteps) peaks_.pop_front();
    peaks_.push_back(0);
  }
  make_way(0).IgnoreError();
}

bool HostLimit::make_room_for(uint64_t frames) {
  if (!settings_.elastic()) return false;
  const MutexLock lock(mutex_);
  const ChunkCache::Size size = cache_.size();
  const uint64_t most = strict() ? frames_beside(outside_bytes(size)) : budget_frames();
  if (!size.resident || frames <= size.frames || frames > most) return false;
  largest_need_frames_ = std::max(largest_need_frames_, frames);
  keep_idle_pages_within(0);
  return cache_.resize(frames).ok();
}

// A quarter is left for what a GPU's libraries and the trainer go on to allocate.
absl::Status HostLimit::settle() {
  if (!settings_.elastic()) return absl::OkStatus();
  const MutexLock lock(mutex_);
  const ChunkCache::Size size = cache_.size();
  if (!size.resident) return absl::OkStatus();
  keep_idle_pages_within(0);
  const uint64_t outside = outside_bytes(size);
  return cache_.resize(
      frames_beside(outside + minus_or_zero(settings_.host_limit_bytes, outside) / 4));
}

absl::Status HostLimit::refusal(uint64_t wanted_bytes, uint64_t frames) const {
  const uint64_t outside = outside_bytes(cache_.size());
  return refusal_error(absl::StrCat(
      "needs ", format_bytes(wanted_bytes), " at once, and the rest of the process has ",
      format_bytes(outside), " of the limit of ", format_bytes(settings_.host_limit_bytes),
      "; set host_limit to ", format_at_least(limit_for(outside + frames * settings_.chunk_bytes)),
      " or more"));
}

uint64_t HostLimit::take_peak() {
  const MutexLock lock(mutex_);
  return std::exchange(untaken_peak_, 0);
}

}  // namespace spillway::tier
