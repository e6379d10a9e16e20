#include "engine/train/patch_store.h"

#include <algorithm>
#include <numeric>

#include "core/status.h"

namespace spillway::engine {

class StoredPatch::Page {
 public:
  Page(std::shared_ptr<PatchStore> home, uint64_t index) : home_(std::move(home)), index_(index) {}
  ~Page() {
    store().discard(extent(0, store().settings().chunk_bytes, Access::kRead));
    const MutexLock lock(home_->mutex_);
    home_->free_pages_.push_back(index_);
  }
  Page(const Page&) = delete;
  Page& operator=(const Page&) = delete;

  tier::TensorStore& store() const { return home_->store_; }
  tier::Extent extent(uint64_t offset_bytes, uint64_t bytes, Access access) const {
    return {home_->buffer_, index_ * store().settings().chunk_bytes + offset_bytes, bytes, access};
  }

 private:
  const std::shared_ptr<PatchStore> home_;
  const uint64_t index_;
};

tier::Extent StoredPatch::Part::extent(Access access) const {
  return page->extent(offset_bytes, bytes, access);
}

absl::Status StoredPatch::read(std::vector<std::byte>& bytes, Stalls& stalls) const {
  bytes.clear();
  for (const Part& part : parts_) {
    SPILLWAY_RETURN_IF_ERROR(part.page->store().read_chunk(
        part.extent(Access::kRead), stalls, [&](std::span<const std::byte> stored) {
          bytes.insert(bytes.end(), stored.begin(), stored.end());
        }));
  }
  return absl::OkStatus();
}

uint64_t StoredPatch::prefetch(Tick due) const {
  uint64_t bytes = 0;
  for (const Part& part : parts_)
    bytes += part.page->store().prefetch(part.extent(Access::kRead), due);
  return bytes;
}

void StoredPatch::expect(Tick due) const {
  for (const Part& part : parts_) part.page->store().expect(part.extent(Access::kRead), due);
}

// Patches that have to spill gain little, and those of 16-bit weights are mostly far smaller than
// the weights.
uint64_t PatchStore::chunks_for(uint64_t weight_bytes, uint64_t budget_bytes,
                                uint64_t chunk_bytes) {
  return divide_up(std::min(weight_bytes, budget_bytes / 2), chunk_bytes);
}

PatchStore::PatchStore(tier::TensorStore& store, uint64_t chunks)
    : store_(store),
      buffer_(store.make_buffer(Role::kOptimizerState, chunks * store.settings().chunk_bytes,
                                std::make_shared<Name>("(updates worked out ahead)"),
                                tier::kCopies)),
      free_pages_(chunks) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

StoredPatch PatchStore::allocate(uint64_t bytes) {
  const uint64_t page_bytes = store_.settings().chunk_bytes;
  // A page takes the mutex when it ends, so these outlast the lock.
  StoredPatch patch;
  std::shared_ptr<const StoredPatch::Page> last, page;
  const MutexLock lock(mutex_);
  page = last = last_page_.lock();
  if (!last) used_bytes_ = page_bytes;
  if (bytes > page_bytes - used_bytes_ + free_pages_.size() * page_bytes) return patch;
  while (bytes > 0) {
    if (used_bytes_ == page_bytes) {
      last_page_ = page =
          std::make_shared<StoredPatch::Page>(shared_from_this(), free_pages_.back());
      free_pages_.pop_back();
      used_bytes_ = 0;
    }
    const uint64_t part = std::min(bytes, page_bytes - used_bytes_);
    patch.parts_.push_back({page, used_bytes_, part});
    used_bytes_ += part;
    bytes -= part;
  }
  return patch;
}

StoredPatch PatchStore::put(std::span<const std::byte> bytes, Tick due) {
  StoredPatch patch = allocate(bytes.size());
  for (const StoredPatch::Part& part : patch.parts_) {
    const tier::Extent extent = part.extent(Access::kWrite);
    store_.expect(extent, due);
    Stalls unseen;
    const absl::StatusOr<tier::Pin> pin = store_.pin({&extent, 1}, tier::Tenure::kBrief, unseen);
    if (!pin.ok()) return {};
    std::ranges::copy(bytes.first(part.bytes), pin->bytes(0).begin());
    bytes = bytes.subspan(part.bytes);
  }
  return patch;
}

}  // namespace spillway::engine
