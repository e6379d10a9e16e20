// The part of TensorStore that copies buffers without moving their bytes, as far as it can.

#include <algorithm>
#include <cstring>

#include "core/sizes.h"
#include "core/status.h"
#include "tier/host/tensor_store.h"

namespace spillway::tier {

bool TensorStore::share_backing(const Extent& source, const Extent& target) {
  const std::span<Chunk> from = source.buffer->chunks_within(source.offset_bytes, source.bytes);
  const std::span<Chunk> to = target.buffer->chunks_within(target.offset_bytes, target.bytes);
  const uint64_t chunk_bytes = settings_.chunk_bytes;
  const uint64_t count = divide_up(source.bytes, chunk_bytes);
  return source.offset_bytes % chunk_bytes == 0 && target.offset_bytes % chunk_bytes == 0 &&
         from.size() == count && to.size() == count && !target.buffer->owes_copies_ &&
         !target.buffer->only_read_ && cache_->share(from, to);
}

void TensorStore::discard(const Extent& extent, Discard which) {
  Buffer& buffer = *extent.buffer;
  if (buffer.owes_copies_) return;
  const std::span<Chunk> chunks = buffer.chunks_within(extent.offset_bytes, extent.bytes);
  if (chunks.empty()) return;
  if (buffer.lazy_copy_) {
    const MutexLock lock(buffer.lazy_copy_->mutex);
    std::fill_n(buffer.lazy_copy_->missing.begin() + (chunks.data() - buffer.chunks_.data()),
                chunks.size(), false);
  }
  cache_->discard(chunks, which);
}

Extent TensorStore::prepare_copy(const Extent& source) {
  const uint64_t chunk_bytes = settings_.chunk_bytes;
  const Buffer& original = *source.buffer;
  const uint64_t begin = source.offset_bytes / chunk_bytes * chunk_bytes;
  const uint64_t end =
      std::min(original.bytes_, round_up(source.offset_bytes + source.bytes, chunk_bytes));
  const BufferPtr copy = make_buffer(original.role_, end - begin, original.name_, kCopies);
  copy->lazy_copy_.reset(new Buffer::LazyCopy{
      source.buffer, begin, std::vector<bool>(divide_up(end - begin, chunk_bytes))});
  return {copy, source.offset_bytes - begin, source.bytes};
}

void TensorStore::start_copy(const BufferPtr& copy) {
  Buffer::LazyCopy& lazy = *copy->lazy_copy_;
  const MutexLock lock(lazy.mutex);
  for (size_t i = 0; i < lazy.missing.size(); ++i) lazy.missing[i] = !share_chunk(*copy, i);
  if (std::ranges::count(lazy.missing, true) == 0) return;
  const MutexLock store_lock(mutex_);
  lazy.source->copies_.push_back(copy);
  lazy.source->owes_copies_ = true;
}

Extent TensorStore::source_of_chunk(const Buffer& copy, size_t index) const {
  const uint64_t begin = index * settings_.chunk_bytes;
  return {copy.lazy_copy_->source, copy.lazy_copy_->offset_bytes + begin,
          std::min(settings_.chunk_bytes, copy.bytes_ - begin)};
}

bool TensorStore::share_chunk(Buffer& copy, size_t index) {
  const auto [source, offset_bytes, bytes, access] = source_of_chunk(copy, index);
  return !source->packed() && !copy.packed() &&
         cache_->share(source->chunks_of(offset_bytes, bytes), {&copy.chunks_[index], 1});
}

absl::Status TensorStore::complete_copy(const Extent& copy, Stalls& stalls) {
  const uint64_t chunk_bytes = settings_.chunk_bytes;
  Buffer::LazyCopy& lazy = *copy.buffer->lazy_copy_;
  for (size_t i = copy.offset_bytes / chunk_bytes; i * chunk_bytes < copy.offset_bytes + copy.bytes;
       ++i) {
    const UnwindableLock lock(lazy.mutex);
    if (lazy.missing[i] && !share_chunk(*copy.buffer, i)) {
      const Extent from = source_of_chunk(*copy.buffer, i);
      const std::array both = {
          from, Extent{copy.buffer, i * chunk_bytes, from.bytes, Access::kOverwrite}};
      SPILLWAY_ASSIGN_OR_RETURN(const Pin pin, pin_as_is(both, Tenure::kBrief, stalls));
      std::memcpy(pin.bytes(1).data(), pin.bytes(0).data(), from.bytes);
    }
    lazy.missing[i] = false;
  }
  return absl::OkStatus();
}

absl::Status TensorStore::pay_copies(const Extent& source, Stalls& stalls) {
  std::vector<BufferPtr> copies;
  {
    const MutexLock lock(mutex_);
    for (const auto& each : source.buffer->copies_) copies.push_back(each.lock());
  }
  for (const BufferPtr& copy : copies) {
    if (!copy) continue;
    const uint64_t start = copy->lazy_copy_->offset_bytes;
    const uint64_t begin = minus_or_zero(source.offset_bytes, start);
    const uint64_t end =
        std::min(copy->bytes_, minus_or_zero(source.offset_bytes + source.bytes, start));
    if (begin < end) SPILLWAY_RETURN_IF_ERROR(complete_copy({copy, begin, end - begin}, stalls));
  }
  return absl::OkStatus();
}

// The source cannot change while the copy's mutex is held, since its writer would need that first.
absl::Status TensorStore::read_chunk(const Extent& extent, Stalls& stalls,
                                     absl::FunctionRef<void(std::span<const std::byte>)> take) {
  const auto read = [&](const Extent& place) {
    SPILLWAY_ASSIGN_OR_RETURN(const Pin pin, pin_as_is({&place, 1}, Tenure::kBrief, stalls));
    take(pin.bytes(0));
    return absl::OkStatus();
  };
  if (Buffer::LazyCopy* const lazy = extent.buffer->lazy_copy_.get()) {
    const UnwindableLock lock(lazy->mutex);
    if (lazy->missing[extent.offset_bytes / settings_.chunk_bytes])
      return read({lazy->source, lazy->offset_bytes + extent.offset_bytes, extent.bytes});
  }
  return read(extent);
}

}  // namespace spillway::tier
