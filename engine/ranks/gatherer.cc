#include "engine/ranks/gatherer.h"

#include "core/status.h"

namespace spillway::engine {
namespace {

// Ranges that depend on the data, such as an embedding's rows, would add up without end.
constexpr size_t kMostRemembered = 1 << 14;

}  // namespace

GatheredCopy::GatheredCopy(Gatherer& gatherer, Source from, LocalTensorPtr made)
    : PendingRead(from.shard->slice(from.range, from.array)),
      source(std::move(from)),
      local(std::move(made)),
      gatherer_(gatherer) {
  gatherer_.copy_bytes_ += local->tensor->bytes();
}

GatheredCopy::~GatheredCopy() {
  gatherer_.copy_bytes_ -= local->tensor->bytes();
  if (replica_) gatherer_.device_.get()->replicas.end_hold(*replica_);
}

absl::Status GatheredCopy::await(Tier tier) {
  if (!requested_) return absl::OkStatus();
  Stalls stall;
  absl::Status status = gatherer_.exchange_.await(*this, stall);
  gatherer_.copies_.charge(source.shard->tensor(), stall);
  if (!status.ok() || !replica_ || tier == Tier::kDevice) return status;
  std::call_once(brought_down_, [this] {
    tier::DeviceTier& device = *gatherer_.device_.get();
    tier::Download download =
        gatherer_.tensors_.download_into(local->tensor, {0, local->elements}, replica_->data);
    download.replica = replica_;
    device.replicas.begin_download(*replica_);
    device.downloader.enqueue(std::move(download));
  });
  return absl::OkStatus();
}

DeviceBytes GatheredCopy::device_bytes_of(const Slice& part) const {
  if (!replica_) return {};
  return {replica_->data + (part.begin - source.range.begin * size_of(local->tensor->dtype)),
          last_tenant_};
}

absl::Status GatheredCopy::take(const Slice& part, Fill fill) {
  if (replica_) return absl::OkStatus();
  Tensor& tensor = *local->tensor;
  const uint64_t start = source.range.begin * size_of(tensor.dtype);
  const MutexLock lock(tensor.mutex);
  return gatherer_.copies_.scan(
      tensor, {Operand{tensor.values, 1, Access::kOverwrite, gatherer_.store_.now() + 1}},
      {part.begin - start, part.end - start},
      [&](const Piece& piece) { fill(start + piece.first, {piece.data[0], piece.elements}); });
}

// A copy may outlast the start of the next, the depth may double by itself, and small copies leave
// gaps in their chunks.
void Gatherer::reserve_for(uint64_t bytes) {
  const MutexLock lock(mutex_);
  largest_bytes_ = std::max(largest_bytes_, bytes);
  total_bytes_ += bytes;
  room_.emplace(store_, Role::kActivation,
                std::min(total_bytes_, 2 * std::min(largest_bytes_, store_.usual_bytes()) +
                                           4 * store_.read_ahead_bytes()));
}

absl::StatusOr<CopyPtr> Gatherer::blank(const GatheredCopy::Source& source) {
  const Tensor& sharded = source.shard->tensor();
  SPILLWAY_ASSIGN_OR_RETURN(
      LocalTensorPtr made,
      tensors_.make({sharded.name(), sharded.dtype, source.range.size(), Role::kActivation}));
  return std::make_shared<GatheredCopy>(*this, source, std::move(made));
}

absl::StatusOr<CopyPtr> Gatherer::fetch(const GatheredCopy::Source& source, Tier tier) {
  SPILLWAY_ASSIGN_OR_RETURN(CopyPtr copy, blank(source));
  if (tier == Tier::kDevice && exchange_.on_device())
    copy->replica_ = device_.get()->replicas.hold(copy->local->tensor, copy->last_tenant_);
  copy->requested_ = true;
  exchange_.request(copy);
  return copy;
}

CopyPtr Gatherer::find(const Shard& shard, Segment range) const {
  const auto found = current_.find({shard.serial, range.begin, range.end});
  return found == current_.end() ? nullptr : found->second.lock();
}

absl::StatusOr<CopyPtr> Gatherer::fetch_weights(const ShardPtr& shard, Segment range, Tier tier) {
  SPILLWAY_ASSIGN_OR_RETURN(CopyPtr copy, fetch({shard, Slice::kValues, range}, tier));
  if (current_.size() > kMostRemembered)
    absl::erase_if(current_, [](const auto& entry) { return entry.second.expired(); });
  current_[{shard->serial, range.begin, range.end}] = copy;
  return copy;
}

absl::StatusOr<CopyPtr> Gatherer::fetch_for_use(const ShardPtr& shard, Segment range, Tier tier) {
  const MutexLock lock(mutex_);
  in_use_bytes_ = shard->slice(range).bytes();
  if (CopyPtr copy = find(*shard, range)) return copy;
  read_ahead(*shard, range);
  return fetch_weights(shard, range, tier);
}

CopyPtr Gatherer::fetch_ahead(const ShardPtr& shard, Segment range, Tier tier) {
  const MutexLock lock(mutex_);
  if (CopyPtr copy = find(*shard, range)) return copy;
  uint64_t depth_bytes = store_.read_ahead_bytes();
  // Copies on the device cannot be evicted, so they take only a part of it.
  if (tier == Tier::kDevice && exchange_.on_device())
    depth_bytes = std::min(depth_bytes, device_.get()->replicas.budget_bytes() / 4);
  const uint64_t used_bytes = std::max(in_use_bytes_, schedule_.held_copy_bytes());
  if (copy_bytes_ + shard->slice(range).bytes() > used_bytes + depth_bytes) return nullptr;
  return fetch_weights(shard, range, tier).value_or(nullptr);
}

void Gatherer::record_use(Gatherable& tensor, const CopyPtr& copy, Tier tier) {
  const auto& [shard, array, range] = copy->source;
  schedule_.use(shard->tensor().use_key,
                {.extent = own_extent(*shard, range),
                 .gather = {&tensor, range, tier, copy->local->tensor->bytes()},
                 .copy = copy});
}

tier::Extent Gatherer::own_extent(const Shard& shard, Segment range) const {
  const size_t width = size_of(shard.tensor().dtype);
  const Segment own = shard.own(range, rank_);
  return {shard.buffer, own.begin * width, own.size() * width};
}

void Gatherer::read_ahead(const Shard& shard, Segment range) {
  tier::Extent own = own_extent(shard, range);
  own.bytes = std::min(own.bytes, store_.read_ahead_bytes());
  store_.prefetch(own, store_.now() + 1);
}

void Gatherer::drop_copies() {
  schedule_.drop_gathered();
  const MutexLock lock(mutex_);
  current_.clear();
  in_use_bytes_ = 0;
}

}  // namespace spillway::engine
