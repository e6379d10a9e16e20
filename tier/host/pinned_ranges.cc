#include "tier/host/pinned_ranges.h"

#include <algorithm>

#include "core/notice.h"
#include "core/sizes.h"

namespace spillway::tier {
namespace {

constexpr uint64_t kMinPinnedBytes = Bytes::mib(64).count();

}  // namespace

void notice_unpinned(const absl::Status& cause) {
  notice(
      "the host budget cannot be pinned, so copies to and from the device are slower; lower "
      "host_budget. " +
      std::string(cause.message()));
}

void PinnedRanges::reset(PageLocker* device, std::span<std::byte> memory, uint64_t chunk_bytes) {
  const MutexLock lock(mutex_);
  unpin_overlapping(0, memory_.size());
  device_ = device;
  memory_ = memory;
  block_bytes_ = std::max(kMinPinnedBytes, chunk_bytes);
  refused_ = false;
  has_device_ = device != nullptr;
}

void PinnedRanges::cover(std::span<const std::byte> part, absl::FunctionRef<void()> then) {
  const MutexLock lock(mutex_);
  if (device_ != nullptr && !part.empty()) {
    const auto begin = static_cast<uint64_t>(part.data() - memory_.data());
    const auto range = begin_by_end_.upper_bound(begin);
    if (range == begin_by_end_.end() || range->second > begin ||
        range->first < begin + part.size()) {
      pin(begin, begin + part.size());
    }
  }
  then();
}

void PinnedRanges::pin(uint64_t begin, uint64_t end) {
  const auto in_blocks = [this](uint64_t from, uint64_t to) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return unpin_overlapping(from / block_bytes_ * block_bytes_,
                             std::min<uint64_t>(round_up(to, block_bytes_), memory_.size()));
  };
  const uint64_t before = bytes_;
  std::tie(begin, end) = in_blocks(begin, end);
  // What is pinned anew grows by a share of itself, or a model's leases would take quadratic time.
  if (const uint64_t more = (before - bytes_) / 8; more >= block_bytes_) {
    std::tie(begin, end) = in_blocks(minus_or_zero(begin, more), end + more);
  }
  if (refused_) return;
  const absl::Status status = device_->pin(memory_.subspan(begin, end - begin));
  refused_ = !status.ok();
  if (refused_) return notice_unpinned(status);
  begin_by_end_[end] = begin;
  bytes_ += end - begin;
}

std::pair<uint64_t, uint64_t> PinnedRanges::unpin_overlapping(uint64_t begin, uint64_t end) {
  for (auto range = begin_by_end_.upper_bound(begin);
       range != begin_by_end_.end() && range->second < end; range = begin_by_end_.erase(range)) {
    const auto [last, first] = *range;
    device_->unpin(memory_.subspan(first, last - first));
    bytes_ -= last - first;
    begin = std::min(begin, first);
    end = std::max(end, last);
  }
  return {begin, end};
}

}  // namespace spillway::tier
