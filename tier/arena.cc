#include "tier/arena.h"

#include <absl/strings/str_cat.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "core/sizes.h"
#include "core/status.h"

namespace spillway::tier {
namespace {

// Keeps memory out of swap as far as the limits allow, and returns how much that is.
uint64_t lock_pages(std::span<std::byte> memory) {
  // Locking on first touch lets a small model under a large budget stay small.
  const auto lock = [&](size_t bytes) { return mlock2(memory.data(), bytes, MLOCK_ONFAULT) == 0; };
  if (lock(memory.size())) return memory.size();

  // Whole huge pages only: a lock that ends inside one would split it.
  rlimit limit{};
  if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0) return 0;
  const size_t allowed =
      std::min<size_t>(memory.size(), limit.rlim_cur) / kHugePageBytes * kHugePageBytes;
  return lock(allowed) ? allowed : 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Arena>> Arena::create(uint64_t bytes) {
  size_t mapped = bytes + kHugePageBytes;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot map the host budget of ", format_bytes(bytes), " (",
                     std::generic_category().message(errno), "); lower host_budget"));
  }
  std::unique_ptr<Arena> arena(new Arena);
  arena->mapping_ = {static_cast<std::byte*>(start), mapped};
  std::align(kHugePageBytes, bytes, start, mapped);
  arena->memory_ = {static_cast<std::byte*>(start), bytes};

  // Advice only. Without huge pages direct I/O is slower, and a core dump does not need weights.
  for (const int advice : {MADV_HUGEPAGE, MADV_DONTFORK, MADV_DONTDUMP}) {
    madvise(start, bytes, advice);
  }
  arena->pinned_bytes_ = lock_pages(arena->memory_);
  return arena;
}

absl::Status Arena::pin_for(Device& device) {
  SPILLWAY_RETURN_IF_ERROR(device.pin(memory_));
  device_ = &device;
  pinned_bytes_ = memory_.size();
  return absl::OkStatus();
}

Arena::~Arena() {
  if (device_ != nullptr) device_->unpin(memory_);
  munmap(mapping_.data(), mapping_.size());
}

}  // namespace spillway::tier
