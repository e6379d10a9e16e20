#include "tier/arena.h"

#include <absl/strings/str_cat.h>
#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "core/sizes.h"
#include "core/status.h"

namespace spillway::tier {

absl::StatusOr<std::unique_ptr<Arena>> Arena::create(uint64_t bytes, Device& device) {
  size_t mapped = bytes + kHugePageBytes;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot map the host budget of ", format_bytes(bytes), " (",
                     std::generic_category().message(errno), "); lower host_budget"));
  }
  std::unique_ptr<Arena> arena(new Arena(device));
  arena->mapping_ = {static_cast<std::byte*>(start), mapped};
  std::align(kHugePageBytes, bytes, start, mapped);
  arena->memory_ = {static_cast<std::byte*>(start), bytes};

  // Advice only. Without huge pages direct I/O is slower, and a core dump does not need weights.
  for (const int advice : {MADV_HUGEPAGE, MADV_DONTFORK, MADV_DONTDUMP}) {
    madvise(start, bytes, advice);
  }
  SPILLWAY_ASSIGN_OR_RETURN(arena->pinned_bytes_, device.pin(arena->memory_));
  return arena;
}

Arena::~Arena() {
  if (pinned_bytes_ > 0) device_.unpin(memory_.first(pinned_bytes_));
  munmap(mapping_.data(), mapping_.size());
}

}  // namespace spillway::tier
