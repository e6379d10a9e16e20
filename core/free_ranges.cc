#include "core/free_ranges.h"

namespace spillway {

FreeRanges::Gap FreeRanges::add(Gap freed) {
  if (const uint64_t end = freed.address + freed.bytes; bytes_at_.contains(end)) {
    freed.bytes += remove(end);
  }
  if (const auto after = bytes_at_.lower_bound(freed.address); after != bytes_at_.begin()) {
    const auto [address, bytes] = *std::prev(after);
    if (address + bytes == freed.address) freed = {address, remove(address) + freed.bytes};
  }
  insert(freed);
  return freed;
}

std::optional<uint64_t> FreeRanges::take(uint64_t bytes) {
  const auto best = by_size_.lower_bound({bytes, 0});
  if (best == by_size_.end()) return std::nullopt;
  const uint64_t address = best->second;
  if (const uint64_t gap = remove(address); gap > bytes) insert({address + bytes, gap - bytes});
  return address;
}

uint64_t FreeRanges::remove(uint64_t address) {
  const uint64_t bytes = bytes_at_.extract(address).mapped();
  by_size_.erase({bytes, address});
  return bytes;
}

void FreeRanges::insert(Gap gap) {
  bytes_at_.emplace(gap.address, gap.bytes);
  by_size_.emplace(gap.bytes, gap.address);
}

}  // namespace spillway
