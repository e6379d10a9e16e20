#include "tier/host/arena.h"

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

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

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

// Any thread of an update may take any chunk, and on the one node that first touched them they
// would share that node's memory bus. A policy that the user has set stays, and a sandbox may
// refuse the calls.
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

absl::Status cannot_map(uint64_t bytes, const std::string& cause) {
  return absl::ResourceExhaustedError(absl::StrCat(
      "cannot map the host budget of ", format_bytes(bytes), " (", cause, "); lower host_budget"));
}

// Addresses cost nothing, unless the process has a limit on them.
uint64_t addresses_for(uint64_t bytes) {
  rlimit limit{};
  const bool unlimited = getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY;
  return unlimited ? std::max(bytes, installed_memory_bytes()) : bytes;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Arena>> Arena::create(uint64_t bytes, uint64_t release_unit_bytes) {
  std::unique_ptr<Arena> arena(new Arena);
  const uint64_t most_bytes = addresses_for(bytes);
  size_t mapped = most_bytes + kHugePageBytes;
  const bool elastic = release_unit_bytes > 0;
  void* start = mmap(nullptr, mapped, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | (elastic ? MAP_NORESERVE : 0), -1, 0);
  if (start == MAP_FAILED) return cannot_map(bytes, std::generic_category().message(errno));
  arena->mapping_ = {static_cast<std::byte*>(start), mapped};
  std::align(kHugePageBytes, most_bytes, start, mapped);
  arena->addresses_ = {static_cast<std::byte*>(start), most_bytes};

  // Advice only. Without huge pages direct I/O is slower, and a core dump does not need weights.
  for (const int advice : {MADV_HUGEPAGE, MADV_DONTFORK, MADV_DONTDUMP})
    madvise(start, most_bytes, advice);
  interleave_over_nodes(arena->addresses_);
  if (elastic) arena->allow_release(release_unit_bytes);
  SPILLWAY_RETURN_IF_ERROR(arena->grow_to(bytes));
  return arena;
}

absl::Status Arena::grow_to(uint64_t bytes) {
  if (bytes <= bytes_) return absl::OkStatus();
  if (bytes > addresses_.size()) {
    return cannot_map(bytes, "this store can grow to " + format_bytes(addresses_.size()));
  }
  if (mprotect(addresses_.data(), bytes, PROT_READ | PROT_WRITE) != 0) {
    return cannot_map(bytes, std::generic_category().message(errno));
  }
  bytes_ = bytes;
  if (lockable_ && device_ == nullptr) pinned_bytes_ = lock_pages(memory());
  return absl::OkStatus();
}

void Arena::allow_release(uint64_t unit_bytes) {
  if (unit_bytes % kHugePageBytes != 0)
    madvise(addresses_.data(), addresses_.size(), MADV_NOHUGEPAGE);
  if (madvise(addresses_.data(), 0, kReleaseLocked) == 0) return;
  lockable_ = false;
  munlock(addresses_.data(), bytes_);
  if (device_ == nullptr) pinned_bytes_ = 0;
}

uint64_t Arena::resident_bytes() const {
  const std::span<std::byte> all = memory();
  std::vector<unsigned char> pages(divide_up(all.size(), page_bytes()));
  if (mincore(all.data(), all.size(), pages.data()) != 0) return 0;
  return std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; }) *
         page_bytes();
}

void Arena::touch(std::span<std::byte> part) {
  for (size_t at = 0; at < part.size(); at += kSmallestPage) part[at] = {};
}

void Arena::release(std::span<std::byte> part) {
  // The kernel would round outward, and a chunk can be smaller than a page of 16 or 64 KiB.
  void* start = part.data();
  size_t bytes = part.size();
  if (std::align(page_bytes(), page_bytes(), start, bytes) == nullptr) return;
  bytes -= bytes % page_bytes();
  if (madvise(start, bytes, kReleaseLocked) != 0) madvise(start, bytes, MADV_DONTNEED);
}

absl::Status Arena::pin_for(PageLocker& device, uint64_t bytes) {
  SPILLWAY_RETURN_IF_ERROR(device.pin(memory().first(bytes)));
  device_ = &device;
  pinned_bytes_ = bytes;
  return absl::OkStatus();
}

Arena::~Arena() {
  if (device_ != nullptr) device_->unpin(memory().first(pinned_bytes_));
  if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
}

}  // namespace spillway::tier
