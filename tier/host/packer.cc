#include "tier/host/packer.h"

#include "core/sizes.h"

namespace spillway::tier {

Packer::Place Packer::take(uint64_t bytes) {
  bytes = round_up(bytes, kAlignment);
  std::optional<uint64_t> address = gaps_.take(bytes);
  if (!address) {
    gaps_.add({packs_opened_++ * stride(), pack_bytes_});
    address = gaps_.take(bytes);
  }
  return {*address / stride(), *address % stride()};
}

bool Packer::give_back(Place place, uint64_t bytes) {
  const FreeRanges::Gap gap =
      gaps_.add({place.pack * stride() + place.offset_bytes, round_up(bytes, kAlignment)});
  if (gap.bytes < pack_bytes_) return false;
  gaps_.remove(gap.address);
  return true;
}

}  // namespace spillway::tier
