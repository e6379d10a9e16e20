#include "core/page_heap.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "core/sizes.h"

namespace spillway {
namespace {

std::span<std::byte> aligned_part(std::span<std::byte> mapping, uint64_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(mapping.data());
  return mapping.subspan(round_up(address, kHugePageBytes) - address, bytes);
}

}  // namespace

std::unique_ptr<PageHeap> PageHeap::create(uint64_t capacity_bytes, uint64_t idle_bytes) {
  capacity_bytes = round_up(capacity_bytes, kHugePageBytes);
  const uint64_t mapped = capacity_bytes + kHugePageBytes;
  void* const start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  madvise(start, mapped, MADV_HUGEPAGE);
  return std::unique_ptr<PageHeap>(
      new PageHeap({static_cast<std::byte*>(start), mapped}, capacity_bytes, idle_bytes));
}

PageHeap::PageHeap(std::span<std::byte> mapping, uint64_t capacity_bytes, uint64_t idle_bytes)
    : mapping_(mapping),
      memory_(aligned_part(mapping, capacity_bytes)),
      idle_limit_bytes_(idle_bytes) {
  free_.add({0, capacity_bytes});
}

PageHeap::~PageHeap() { munmap(mapping_.data(), mapping_.size()); }

bool PageHeap::owns(const void* block) const {
  return reinterpret_cast<uintptr_t>(block) - reinterpret_cast<uintptr_t>(memory_.data()) <
         memory_.size();
}

void* PageHeap::allocate(uint64_t bytes) {
  if (bytes > memory_.size()) return nullptr;
  bytes = round_up(bytes, kAlignment);
  const UnwindableLock lock(mutex_);
  const std::optional<uint64_t> address = free_.take(bytes);
  if (!address) return nullptr;
  block_bytes_.emplace(*address, bytes);
  live_bytes_ += bytes;
  const uint64_t end = divide_up(*address + bytes, kHugePageBytes);
  if (end > pages_.size()) pages_.resize(end, Page::kAbsent);
  for (uint64_t page = *address / kHugePageBytes; page < end; ++page) {
    const Page was = std::exchange(pages_[page], Page::kTouched);
    if (was == Page::kTouched) continue;
    if (was != Page::kAbsent) --kept_pages_;
    ++touched_pages_;
    fresh_pages_.push_back(page);
  }
  least_idle_bytes_ = std::min(least_idle_bytes_, idle());
  return memory_.data() + *address;
}

void PageHeap::free(void* block) {
  const uint64_t address = static_cast<std::byte*>(block) - memory_.data();
  const UnwindableLock lock(mutex_);
  const uint64_t bytes = block_bytes_.extract(address).mapped();
  free_.add({address, bytes});
  live_bytes_ -= bytes;
  if (idle() > least_idle_bytes_ + idle_limit_bytes_) release_idle_pages();
}

std::optional<uint64_t> PageHeap::untouched_bytes() {
  const UnwindableLock lock(mutex_);
  if (fresh_pages_.empty()) return std::nullopt;
  std::erase_if(fresh_pages_, [&](uint64_t page) {
    unsigned char resident = 0;
    return mincore(&memory_[page * kHugePageBytes], 1, &resident) != 0 || (resident & 1) != 0;
  });
  return fresh_pages_.size() * kHugePageBytes;
}

void PageHeap::end_cycle(absl::FunctionRef<uint64_t()> firm_bytes) {
  const UnwindableLock lock(mutex_);
  if (pages_.size() * kHugePageBytes > idle_limit_bytes_)
    firm_pages_ = firm_bytes() / kHugePageBytes;
  cycling_ = true;
  age_kept_pages();
}

uint64_t PageHeap::kept_bytes() {
  const UnwindableLock lock(mutex_);
  return kept_pages_ * kHugePageBytes;
}

void PageHeap::keep_at_most(uint64_t bytes) {
  const UnwindableLock lock(mutex_);
  most_kept_pages_ = bytes / kHugePageBytes;
  for (uint64_t page = pages_.size(); kept_pages_ > most_kept_pages_;) {
    --page;
    if (pages_[page] == Page::kKept || pages_[page] == Page::kStale) drop(page, page + 1);
  }
}

void PageHeap::trim() {
  const UnwindableLock lock(mutex_);
  if (std::exchange(cycling_, false)) {
    age_kept_pages();
    age_kept_pages();
  }
  release_idle_pages();
}

void PageHeap::age_kept_pages() {
  for (uint64_t page = 0; page < pages_.size(); ++page) {
    if (pages_[page] == Page::kKept) {
      pages_[page] = Page::kStale;
    } else if (pages_[page] == Page::kStale) {
      drop(page, page + 1);
    }
  }
}

uint64_t PageHeap::idle() const { return touched_pages_ * kHugePageBytes - live_bytes_; }

// Some kernels take lazily freed pages as soon as they are cold, with memory to spare, and those
// come back a small page at a time.
void PageHeap::keep(uint64_t first, uint64_t end) {
  for (uint64_t page = first; page < end; ++page) pages_[page] = Page::kKept;
  touched_pages_ -= end - first;
  kept_pages_ += end - first;
  advise(std::max(first, firm_pages_), end, MADV_FREE);
}

void PageHeap::drop(uint64_t first, uint64_t end) {
  for (uint64_t page = first; page < end; ++page) {
    --(std::exchange(pages_[page], Page::kAbsent) == Page::kTouched ? touched_pages_ : kept_pages_);
  }
  advise(first, end, MADV_DONTNEED);
}

void PageHeap::advise(uint64_t first, uint64_t end, int advice) const {
  if (first < end)
    madvise(&memory_[first * kHugePageBytes], (end - first) * kHugePageBytes, advice);
}

void PageHeap::release_idle_pages() {
  for (const auto& [address, bytes] : free_.gaps()) {
    const uint64_t end = std::min<uint64_t>((address + bytes) / kHugePageBytes, pages_.size());
    // Each run of touched pages takes one call, or two if only its start can be kept.
    for (uint64_t page = divide_up(address, kHugePageBytes); page < end; ++page) {
      const uint64_t first = page;
      while (page < end && pages_[page] == Page::kTouched) ++page;
      const uint64_t kept = cycling_ ? std::min(page - first, most_kept_pages_ - kept_pages_) : 0;
      keep(first, first + kept);
      drop(first + kept, page);
    }
  }
  std::erase_if(fresh_pages_, [&](uint64_t page) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return pages_[page] != Page::kTouched;
  });
  least_idle_bytes_ = idle();
}

}  // namespace spillway
