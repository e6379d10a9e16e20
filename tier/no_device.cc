// No accelerator: the host is the top tier, and pinning only keeps it out of swap.

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>

#include "core/sizes.h"
#include "tier/device.h"

namespace spillway::tier {
namespace {

class NoDevice final : public Device {
 public:
  absl::StatusOr<uint64_t> pin(std::span<std::byte> host) override {
    // Locking on first touch lets a small model under a large budget stay small.
    const auto lock = [&](size_t bytes) { return mlock2(host.data(), bytes, MLOCK_ONFAULT) == 0; };
    if (lock(host.size())) return host.size();

    // Whole huge pages only: a lock that ends inside one would split it.
    rlimit limit{};
    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0) return 0;
    const size_t allowed =
        std::min<size_t>(host.size(), limit.rlim_cur) / kHugePageBytes * kHugePageBytes;
    return lock(allowed) ? allowed : 0;
  }

  void unpin(std::span<std::byte> host) override { munlock(host.data(), host.size()); }

  TierStats stats() const override { return {}; }
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> open_device(const Config& /*config*/) {
  return std::make_unique<NoDevice>();
}

}  // namespace spillway::tier
