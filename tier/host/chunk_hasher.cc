#include "tier/host/chunk_hasher.h"

#include <algorithm>

#include "core/sizes.h"

namespace spillway::tier {

ChunkHasher::ChunkHasher(const Pin& pin) : pin_(pin), progress_(pin.extents_.size()) {
  const uint64_t chunk_bytes = pin.store_->settings().chunk_bytes;
  std::optional<bool> spilling;
  for (size_t i = 0; i < progress_.size(); ++i) {
    const auto& [buffer, offset, bytes, access] = pin.extents_[i];
    if (access == Access::kRead) continue;
    const std::span<Chunk> chunks = buffer->chunks_within(offset, bytes);
    if (chunks.empty()) continue;
    if (!spilling) spilling = pin.store_->spilling();
    if (!*spilling) return;
    progress_[i].sum.emplace();
    progress_[i].left = chunks;
    progress_[i].offset_bytes = round_up(offset, chunk_bytes) - offset;
  }
}

void ChunkHasher::advance(size_t extent, uint64_t bytes) {
  auto& [left, offset_bytes, summed_bytes, sum] = progress_[extent];
  ChunkCache& cache = *pin_.store_->cache_;
  // The last chunk of a buffer ends with padding, which is final too.
  if (bytes == pin_.extents_[extent].bytes) bytes = UINT64_MAX;
  while (!left.empty() && bytes > offset_bytes + summed_bytes) {
    Chunk& chunk = left.front();
    const uint64_t end = std::min<uint64_t>(chunk.bytes, bytes - offset_bytes);
    sum->add({cache.memory_of(chunk) + summed_bytes, end - summed_bytes});
    summed_bytes = end;
    if (end < chunk.bytes) return;
    cache.seal(chunk, sum->finish());
    offset_bytes += std::exchange(summed_bytes, 0);
    left = left.subspan(1);
  }
}

}  // namespace spillway::tier
