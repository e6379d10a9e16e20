// Holds patches from backward until their step, in a buffer of the store, so within the budgets.
#pragma once

#include <absl/container/inlined_vector.h>

#include "engine/tensors/tensor.h"

namespace spillway::engine {

class PatchStore;

// The bytes of one patch, or of none. Their room is free again once the last copy of this is gone.
class StoredPatch {
 public:
  explicit operator bool() const { return !parts_.empty(); }

  absl::Status read(std::vector<std::byte>& bytes, Stalls& stalls) const;
  // Returns the bytes that have to be read.
  uint64_t prefetch(Tick due) const;
  void expect(Tick due) const;

 private:
  friend class PatchStore;
  class Page;
  struct Part {
    tier::Extent extent(Access access) const;

    std::shared_ptr<const Page> page;
    uint64_t offset_bytes = 0;  // in the page
    uint64_t bytes = 0;
  };

  absl::InlinedVector<Part, 2> parts_;
};

// Patches lie end to end, over pages of one chunk each. Safe from several threads.
class PatchStore : public std::enable_shared_from_this<PatchStore> {
 public:
  // How many chunks it should have, for logs of that many bytes of weights.
  static uint64_t chunks_for(uint64_t weight_bytes, uint64_t budget_bytes, uint64_t chunk_bytes);

  // Reserve its room before the first `put`.
  PatchStore(tier::TensorStore& store, uint64_t chunks);

  uint64_t chunks() const { return buffer_->bytes() / store_.settings().chunk_bytes; }
  // Gives no patch if it is full, or if the store has failed.
  StoredPatch put(std::span<const std::byte> bytes, Tick due);

 private:
  friend class StoredPatch;

  StoredPatch allocate(uint64_t bytes);

  tier::TensorStore& store_;
  const BufferPtr buffer_;

  Mutex mutex_;
  std::vector<uint64_t> free_pages_ ABSL_GUARDED_BY(mutex_);
  std::weak_ptr<const StoredPatch::Page> last_page_ ABSL_GUARDED_BY(mutex_);
  uint64_t used_bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // of the last page
};

}  // namespace spillway::engine
