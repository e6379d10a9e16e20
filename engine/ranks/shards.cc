#include "engine/ranks/shards.h"

#include "core/status.h"

namespace spillway::engine {

Slice Shard::slice(Segment elements, Slice::Array array) const {
  const bool masters = array == Slice::kMasters || array == Slice::kLastMasters;
  const size_t width = masters ? sizeof(float) : size_of(tensor().dtype);
  return {serial, array, elements.begin * width, elements.end * width, layout().block * width};
}

void Shards::add(const ShardPtr& shard) {
  const MutexLock lock(mutex_);
  entries_[shard->serial = ++last_serial_] = {shard};
}

void Shards::retire(uint64_t serial) {
  ShardPtr gone;  // it is destroyed after the lock has been released
  const MutexLock lock(mutex_);
  const auto found = entries_.find(serial);
  if (found != entries_.end() && ++found->second.retirements == ranks_)
    gone = std::move(entries_.extract(found).mapped().shard);
}

ShardPtr Shards::find(uint64_t serial) const {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(serial);
  return found == entries_.end() ? nullptr : found->second.shard;
}

Segment Shards::own_part(const Slice& slice, size_t width) const {
  const uint64_t begin = slice.begin_at(rank_, ranks_);
  return {begin / width, (begin + slice.bytes_at(rank_, ranks_)) / width};
}

absl::Status Shards::read(const Slice& slice, std::span<std::byte> bytes) {
  const ShardPtr found = find(slice.serial);
  if (!found) return absl::NotFoundError("a rank reads a tensor that all have removed");
  if (bytes.empty()) return absl::OkStatus();
  Shard& shard = *found;
  const Segment elements = own_part(slice, size_of(shard.tensor().dtype));
  switch (slice.array) {
    case Slice::kValues:  // other ranks may be about to read the same chunks
      return shard.values->read(elements, bytes.data(), /*ranks=*/false);
    case Slice::kMasters:
    case Slice::kLastMasters:
      return shard.values->read_masters(
          own_part(slice, sizeof(float)),
          slice.array == Slice::kMasters ? MastersAsOf::kNow : MastersAsOf::kLastStep,
          reinterpret_cast<float*>(bytes.data()));
    case Slice::kGradient: {
      const MutexLock lock(shard.mutex);
      SPILLWAY_RETURN_IF_ERROR(advance(shard, {}));
      return shard.mean->read(elements, bytes.data());
    }
    default:
      return shard.state->read(slice.array - Slice::kState, slice.begin_at(rank_, ranks_), bytes);
  }
}

absl::Status Shards::write(const Slice& slice, std::span<const std::byte> bytes) {
  const ShardPtr found = find(slice.serial);
  if (!found || bytes.empty()) return absl::OkStatus();
  Shard& shard = *found;
  const Segment elements = own_part(slice, size_of(shard.tensor().dtype));
  if (slice.array != Slice::kGradient) return shard.values->write(elements, bytes.data());
  const MutexLock lock(shard.mutex);
  SPILLWAY_RETURN_IF_ERROR(advance(shard, slice.version));
  if (!slice.version.started()) return shard.mean->write(elements, bytes.data());
  if (shard.version != slice.version || shard.discarded) return absl::OkStatus();
  return shard.mean->accumulate({bytes.data(), elements});
}

std::optional<DType> Shards::dtype_of(const Slice& slice) const {
  const ShardPtr found = find(slice.serial);
  return found ? std::optional(found->tensor().dtype) : std::nullopt;
}

// Makes the mean if there is none, and starts it from zeros if that version is a later one.
absl::Status Shards::advance(Shard& shard, Version version) {
  if (!shard.mean) {
    SPILLWAY_ASSIGN_OR_RETURN(
        shard.mean, shard.values->make_gradient(shard.tensor().dtype, shard.tensor().elements));
  }
  if (version <= shard.version) return absl::OkStatus();
  shard.version = version;
  shard.discarded = false;
  return shard.mean->reset(/*present=*/true);
}

absl::StatusOr<TensorPtr> Shards::gradient(Shard& shard, Version version) {
  const MutexLock lock(shard.mutex);
  SPILLWAY_RETURN_IF_ERROR(advance(shard, version));
  if (!version.started()) {
    shard.discarded = true;
    SPILLWAY_RETURN_IF_ERROR(shard.mean->reset(/*present=*/true));
  } else if (shard.version != version || shard.discarded) {
    return absl::FailedPreconditionError(
        "this gradient of " + shard.tensor().name() +
        " has been cleared or replaced; shared weights have one at a time, so clear it on every "
        "rank together, and keep a copy of one that is needed later");
  }
  return shard.mean->tensor;
}

void Shards::discard(Shard& shard, Version version) {
  const MutexLock lock(shard.mutex);
  if (!version.started() || !advance(shard, version).ok() || shard.version != version) return;
  shard.discarded = true;
  shard.mean->reset(/*present=*/false).IgnoreError();
}

}  // namespace spillway::engine
