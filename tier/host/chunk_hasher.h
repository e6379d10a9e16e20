// Makes the checksums of pinned chunks as they are written, while each part is in the core's cache.
#pragma once

#include "core/checksum.h"
#include "tier/host/tensor_store.h"

namespace spillway::tier {

// It leaves out chunks that an extent only partly covers, which may have another writer, and does
// nothing while no chunk has to spill. Nobody else may be writing the extents.
class ChunkHasher {
 public:
  explicit ChunkHasher(const Pin& pin);

  // Says that the first so many bytes of an extent are final.
  void advance(size_t extent, uint64_t bytes);

 private:
  struct Progress {
    std::span<Chunk> left;
    uint64_t offset_bytes = 0;  // of the first of those, in the extent
    uint64_t summed_bytes = 0;  // of that chunk
    std::optional<Checksum> sum;
  };

  const Pin& pin_;
  absl::InlinedVector<Progress, 6> progress_;
};

}  // namespace spillway::tier
