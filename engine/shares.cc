#include "engine/shares.h"

#include <cstring>

#include "core/status.h"
#include "engine/access.h"

namespace spillway::engine {

Slice Share::slice(Segment elements, Slice::Array array) const {
  const bool masters = array == Slice::kMasters || array == Slice::kLastMasters;
  const size_t width = masters ? sizeof(float) : size_of(tensor->dtype);
  return {serial, array, elements.begin * width, elements.end * width, spread.block * width};
}

void Shares::add(const SharePtr& share) {
  const MutexLock lock(mutex_);
  entries_[share->serial = ++last_serial_] = {share};
}

void Shares::retire(uint64_t serial) {
  SharePtr gone;
  {
    const MutexLock lock(mutex_);
    const auto found = entries_.find(serial);
    if (found == entries_.end() || ++found->second.retirements < ranks_) return;
    gone = entries_.extract(found).mapped().share;
  }
  Share& share = *gone;
  if (share.state != StateId::kNone) return local_.remove(share.state);
  const MutexLock lock(share.mutex);
  local_.remove(share.mean);
  local_.remove(share.tensor->id);
}

SharePtr Shares::find(uint64_t serial) const {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(serial);
  return found == entries_.end() ? nullptr : found->second.share;
}

absl::Status Shares::read(const Slice& slice, std::span<std::byte> bytes) {
  const SharePtr found = find(slice.serial);
  if (!found) return absl::NotFoundError("a rank reads a tensor that all have removed");
  if (bytes.empty()) return absl::OkStatus();
  Share& share = *found;
  const uint64_t offset_bytes = slice.begin_at(rank_, ranks_);
  const std::span masters(reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float));
  switch (slice.array) {
    case Slice::kValues:
      return read_values(*share.tensor, offset_bytes, bytes);
    case Slice::kMasters:
      return local_.read_masters(share.tensor->id, masters, offset_bytes / sizeof(float));
    case Slice::kLastMasters:
      return local_.read_last_masters(share.tensor->id, masters, offset_bytes / sizeof(float));
    case Slice::kGradient: {
      const MutexLock lock(share.mutex);
      return local_.read(share.mean, bytes, offset_bytes / size_of(share.tensor->dtype));
    }
    default:
      return local_.read_state(share.state, slice.array - Slice::kState, bytes, offset_bytes);
  }
}

// It says nothing of when the chunks are next needed, since other ranks may be about to read them.
absl::Status Shares::read_values(Tensor& tensor, uint64_t offset_bytes,
                                 std::span<std::byte> bytes) {
  const uint64_t end = offset_bytes + bytes.size();
  const uint64_t chunk_bytes = core_.store->settings().chunk_bytes;
  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(make_current(core_, tensor, Access::kRead, end / size_of(tensor.dtype)));
  for (uint64_t at = offset_bytes; at < end;) {
    const tier::Extent extent{tensor.values, at,
                              std::min(end - at, chunk_bytes - at % chunk_bytes)};
    Stalls unseen;
    const auto pin = core_.store->pin({&extent, 1}, tier::Tenure::kBrief, unseen);
    SPILLWAY_RETURN_IF_ERROR(annotate(pin.status(), tensor.name()));
    std::memcpy(&bytes[at - offset_bytes], pin->bytes(0).data(), extent.bytes);
    at += extent.bytes;
  }
  return absl::OkStatus();
}

absl::Status Shares::write(const Slice& slice, std::span<const std::byte> bytes) {
  const SharePtr found = find(slice.serial);
  if (!found || bytes.empty()) return absl::OkStatus();
  Share& share = *found;
  const MutexLock lock(share.mutex);
  return local_.write(slice.array == Slice::kGradient ? share.mean : share.tensor->id, bytes,
                      slice.begin_at(rank_, ranks_) / size_of(share.tensor->dtype));
}

std::optional<DType> Shares::dtype_of(const Slice& slice) const {
  const SharePtr found = find(slice.serial);
  return found ? std::optional(found->tensor->dtype) : std::nullopt;
}

absl::Status Shares::add(const Slice& slice, std::span<const std::byte> bytes) {
  const SharePtr found = find(slice.serial);
  if (!found || bytes.empty()) return absl::OkStatus();
  Share& share = *found;
  const MutexLock lock(share.mutex);
  SPILLWAY_RETURN_IF_ERROR(advance(share, slice.version));
  if (share.version != slice.version || share.discarded) return absl::OkStatus();
  return local_.accumulate(share.mean, bytes,
                           slice.begin_at(rank_, ranks_) / size_of(share.tensor->dtype));
}

absl::Status Shares::advance(Share& share, Version version) {
  if (share.mean == TensorId::kNone) {
    SPILLWAY_ASSIGN_OR_RETURN(share.mean,
                              local_.add_gradient(share.tensor->id, share.tensor->elements));
  }
  if (version <= share.version) return absl::OkStatus();
  share.version = version;
  share.discarded = false;
  return local_.zero(share.mean);
}

absl::StatusOr<TensorId> Shares::gradient(Share& share, Version version) {
  const MutexLock lock(share.mutex);
  SPILLWAY_RETURN_IF_ERROR(advance(share, version));
  if (!version.started()) {
    share.discarded = true;
    SPILLWAY_RETURN_IF_ERROR(local_.zero(share.mean));
  } else if (share.version != version || share.discarded) {
    return absl::FailedPreconditionError(
        "this gradient of " + share.tensor->name() +
        " has been cleared or replaced; shared weights have one at a time, so clear it on every "
        "rank together, and keep a copy of one that is needed later");
  }
  return share.mean;
}

void Shares::discard(Share& share, Version version) {
  const MutexLock lock(share.mutex);
  if (!version.started() || !advance(share, version).ok() || share.version != version) return;
  share.discarded = true;
  local_.clear(share.mean).IgnoreError();
}

}  // namespace spillway::engine
