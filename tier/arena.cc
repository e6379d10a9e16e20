#include "tier/arena.h"

#include <absl/strings/str_cat.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <vector>

#include "core/machine.h"
#include "core/sizes.h"
#include "core/status.h"

namespace spillway::tier {
namespace {

// MADV_DONTNEED_LOCKED, which older headers and kernels before 5.18 lack.
constexpr int kReleaseLocked = 24;
constexpr size_t kSmallestPage = 4096;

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

// Any Adam thread may take any chunk, and on the one node that first touched them they would share
// that node's memory bus. A policy that the user has set stays, and a sandbox may refuse the calls.
void interleave_over_nodes(std::span<std::byte> memory) {
  constexpr size_t kWordBits = 64;
  const std::vector<unsigned> nodes = usable_nodes();
  int policy = MPOL_DEFAULT;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
  if (nodes.empty() || policy != MPOL_DEFAULT) return;
  std::vector<uint64_t> mask(nodes.back() / kWordBits + 1);
  for (const unsigned node : nodes) mask[node / kWordBits] |= uint64_t{1} << node % kWordBits;
  // The kernel reads one bit fewer than it is told.
  syscall(SYS_mbind, memory.data(), memory.size(), MPOL_INTERLEAVE, mask.data(),
          mask.size() * kWordBits + 1, 0);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Arena>> Arena::create(uint64_t bytes, uint64_t release_unit_bytes) {
  size_t mapped = bytes + kHugePageBytes;
  const bool elastic = release_unit_bytes > 0;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | (elastic ? MAP_NORESERVE : 0), -1, 0);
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
  const int pages = release_unit_bytes % kHugePageBytes == 0 ? MADV_HUGEPAGE : MADV_NOHUGEPAGE;
  for (const int advice : {pages, MADV_DONTFORK, MADV_DONTDUMP}) madvise(start, bytes, advice);
  interleave_over_nodes(arena->memory_);
  if (!elastic || madvise(start, bytes, kReleaseLocked) == 0) {
    arena->pinned_bytes_ = lock_pages(arena->memory_);
  }
  return arena;
}

uint64_t Arena::resident_bytes() const {
  const auto page_bytes = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  std::vector<unsigned char> pages(divide_up(memory_.size(), page_bytes));
  if (mincore(memory_.data(), memory_.size(), pages.data()) != 0) return 0;
  return std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; }) *
         page_bytes;
}

void Arena::touch(std::span<std::byte> part) {
  for (size_t at = 0; at < part.size(); at += kSmallestPage) part[at] = {};
}

void Arena::release(std::span<std::byte> part) {
  if (madvise(part.data(), part.size(), kReleaseLocked) != 0) {
    madvise(part.data(), part.size(), MADV_DONTNEED);
  }
}

absl::Status Arena::pin_for(Device& device, uint64_t bytes) {
  SPILLWAY_RETURN_IF_ERROR(device.pin(memory_.first(bytes)));
  device_ = &device;
  pinned_for_device_ = memory_.first(bytes);
  pinned_bytes_ = bytes;
  return absl::OkStatus();
}

Arena::~Arena() {
  if (device_ != nullptr) device_->unpin(pinned_for_device_);
  munmap(mapping_.data(), mapping_.size());
}

}  // namespace spillway::tier
