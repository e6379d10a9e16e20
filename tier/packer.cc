#include "tier/packer.h"

#include "core/sizes.h"

namespace spillway::tier {

Packer::Place Packer::take(uint64_t bytes) {
  bytes = round_up(bytes, kAlignment);
  if (by_size_.lower_bound({bytes, 0}) == by_size_.end()) {
    insert(packs_opened_++ * pack_bytes_, pack_bytes_);
  }
  const uint64_t address = by_size_.lower_bound({bytes, 0})->second;
  if (const uint64_t gap = erase(address); gap > bytes) insert(address + bytes, gap - bytes);
  return {address / pack_bytes_, address % pack_bytes_};
}

bool Packer::give_back(Place place, uint64_t bytes) {
  uint64_t begin = place.pack * pack_bytes_ + place.offset_bytes;
  uint64_t end = begin + round_up(bytes, kAlignment);
  if (end % pack_bytes_ != 0 && bytes_at_.contains(end)) end += erase(end);
  if (auto gap = bytes_at_.lower_bound(begin); place.offset_bytes > 0 && gap != bytes_at_.begin()) {
    --gap;
    if (gap->first + gap->second == begin) begin -= erase(gap->first);
  }
  if (end - begin == pack_bytes_) return true;
  insert(begin, end - begin);
  return false;
}

void Packer::insert(uint64_t address, uint64_t bytes) {
  bytes_at_.emplace(address, bytes);
  by_size_.emplace(bytes, address);
}

uint64_t Packer::erase(uint64_t address) {
  const uint64_t bytes = bytes_at_.extract(address).mapped();
  by_size_.erase({bytes, address});
  return bytes;
}

}  // namespace spillway::tier
