#include "tier/sealer.h"

#include <algorithm>

#include "core/sizes.h"
#include "tier/checksum.h"

namespace spillway::tier {

void Sealer::FreeState::operator()(XXH3_state_s* state) const { XXH3_freeState(state); }

Sealer::Sealer(const Pin& pin) : pin_(pin), progress_(pin.extents_.size()) {
  const uint64_t chunk_bytes = pin.store_->settings().chunk_bytes;
  std::optional<bool> spilling;
  for (size_t i = 0; i < progress_.size(); ++i) {
    const auto& [buffer, offset, bytes, access] = pin.extents_[i];
    const uint64_t first = divide_up(offset, chunk_bytes);
    const uint64_t end =
        offset + bytes == buffer->bytes() ? buffer->chunks_.size() : (offset + bytes) / chunk_bytes;
    if (access == Access::kRead || first >= end) continue;
    if (!spilling) spilling = pin.store_->spilling();
    if (!*spilling) return;
    // Without a state the chunks stay unsealed, and are summed when they are written.
    progress_[i].state.reset(XXH3_createState());
    if (!progress_[i].state) continue;
    progress_[i].left = std::span(buffer->chunks_).subspan(first, end - first);
    progress_[i].offset_bytes = first * chunk_bytes - offset;
  }
}

void Sealer::advance(size_t extent, uint64_t bytes) {
  auto& [left, offset_bytes, summed_bytes, state] = progress_[extent];
  ChunkCache& cache = *pin_.store_->cache_;
  // The last chunk of a buffer ends with padding, which is final too.
  if (bytes == pin_.extents_[extent].bytes) bytes = UINT64_MAX;
  while (!left.empty() && bytes > offset_bytes + summed_bytes) {
    Chunk& chunk = left.front();
    const uint64_t end = std::min<uint64_t>(chunk.bytes, bytes - offset_bytes);
    if (summed_bytes == 0) XXH3_64bits_reset(state.get());
    XXH3_64bits_update(state.get(), cache.memory_of(chunk) + summed_bytes, end - summed_bytes);
    summed_bytes = end;
    if (end < chunk.bytes) return;
    cache.seal(chunk, XXH3_64bits_digest(state.get()));
    offset_bytes += std::exchange(summed_bytes, 0);
    left = left.subspan(1);
  }
}

}  // namespace spillway::tier
