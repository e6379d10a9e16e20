#include "engine/gatherer.h"

#include "core/checksum.h"
#include "core/status.h"
#include "engine/device_tier.h"

namespace spillway::engine {
namespace {

// Bounds the work that a surprise wastes when tensors are tiny.
constexpr size_t kMaxAhead = 256;
// Ranges that depend on the data, such as an embedding's rows, would add up without end.
constexpr size_t kMaxKnown = 1 << 18;

tier::Extent own_extent(const Copy::Source& source, int rank) {
  const size_t width = size_of(source.share->tensor->dtype);
  const auto [begin, end] = source.share->own(source.range, rank);
  return {source.share->values, begin * width, (end - begin) * width};
}

}  // namespace

Copy::Copy(Core& core, int rank, Source from, std::shared_ptr<Tensor> made,
           std::atomic<uint64_t>& all_bytes)
    : Arrival(from.share->slice(from.range, from.array)),
      source(std::move(from)),
      tensor(std::move(made)),
      core_(core),
      rank_(rank),
      all_bytes_(all_bytes) {
  all_bytes_ += tensor->bytes();
}

Copy::~Copy() {
  all_bytes_ -= tensor->bytes();
  if (replica_) core_.device()->replicas.end_hold(*replica_);
  core_.remove(tensor->id);
}

DeviceBytes Copy::place_of(const Slice& part) const {
  if (!replica_) return {};
  return {replica_->data + (part.begin - source.range.begin * size_of(tensor->dtype)),
          last_tenant_};
}

// Whoever then uses it on the host waits for the download.
void Copy::bring_down() {
  if (!replica_) return;
  std::call_once(brought_down_, [this] {
    DeviceTier& tier = *core_.device();
    tier.replicas.begin_download(*replica_);
    tier.downloader.enqueue({replica_->region, replica_->data, replica_});
  });
}

absl::Status Copy::take(const Slice& part, Fill fill) {
  const size_t width = size_of(tensor->dtype);
  const uint64_t start = source.range.begin * width;
  if (!replica_) {
    Tensor& whole = *tensor;
    const MutexLock lock(whole.mutex);
    SPILLWAY_RETURN_IF_ERROR(core_.sweep(
        whole, {Stream{whole.values, 1, Access::kOverwrite, core_.prefetcher.now() + 1}},
        {part.begin - start, part.end - start},
        [&](const Piece& piece) { fill(start + piece.first, {piece.data[0], piece.elements}); }));
  }
  if (source.array != Slice::kValues || part.end < source.range.end * width)
    return absl::OkStatus();
  // The ranks read in step, so this is when the share has been used.
  if (const tier::Extent own = own_extent(source, rank_); own.bytes > 0) {
    core_.prefetcher.use(source.share->tensor->subject,
                         {own.buffer, Access::kRead, nullptr, own.offset_bytes, own.bytes});
  }
  return absl::OkStatus();
}

// A copy may outlast the start of the next, the depth may double by itself, and small copies leave
// gaps in their chunks.
void Gatherer::announce(uint64_t bytes) {
  tier::TensorStore& store = *core_.store;
  const MutexLock lock(mutex_);
  largest_bytes_ = std::max(largest_bytes_, bytes);
  total_bytes_ += bytes;
  room_.emplace(store, Role::kActivation,
                std::min(total_bytes_, 2 * std::min(largest_bytes_, store.usual_bytes()) +
                                           4 * core_.prefetcher.depth_bytes()));
}

absl::StatusOr<CopyPtr> Gatherer::blank(const Copy::Source& source) {
  const Tensor& shared = *source.share->tensor;
  SPILLWAY_ASSIGN_OR_RETURN(const TensorId id,
                            core_.add({shared.name(), shared.dtype,
                                       source.range.end - source.range.begin, Role::kActivation}));
  SPILLWAY_ASSIGN_OR_RETURN(auto made, core_.find(id));
  return std::make_shared<Copy>(core_, rank_, source, std::move(made), copy_bytes_);
}

absl::StatusOr<CopyPtr> Gatherer::fetch(const Copy::Source& source, Tier tier) {
  SPILLWAY_ASSIGN_OR_RETURN(CopyPtr copy, blank(source));
  if (tier == Tier::kDevice && exchange_.on_device()) {
    copy->replica_ = core_.device()->replicas.hold(copy->tensor, copy->last_tenant_);
  }
  copy->requested_ = true;
  exchange_.request(copy);
  return copy;
}

void Gatherer::read_ahead(const Copy::Source& source) {
  tier::Extent own = own_extent(source, rank_);
  own.bytes = std::min(own.bytes, core_.prefetcher.depth_bytes());
  core_.store->prefetch(own, core_.prefetcher.now() + 1);
}

CopyPtr Gatherer::current_copy(const Known& known) const {
  return known.epoch == epoch_ ? known.copy.lock() : nullptr;
}

absl::StatusOr<CopyPtr> Gatherer::use(const Copy::Source& source, Tier tier) {
  const std::array key = {source.share->serial, source.range.begin, source.range.end};
  const UseOrder::Symbol symbol = checksum(std::as_bytes(std::span(key)));
  const MutexLock lock(mutex_);
  if (known_.size() > kMaxKnown) known_.clear();
  Known& known = known_[symbol];
  CopyPtr copy = current_copy(known);
  if (!copy || !copy->holds(source)) {
    // What is expected, the prefetcher has asked the drive for already.
    if (order_.upcoming(0) != symbol) read_ahead(source);
    SPILLWAY_ASSIGN_OR_RETURN(copy, fetch(source, tier));
    known = {source.share, source.range, copy, epoch_};
  }
  known.tier = tier;
  if (order_.use(symbol) && !ahead_.empty()) {
    ahead_.pop_front();
  } else {
    ahead_.clear();
  }
  gather_ahead(copy->tensor->bytes());
  return copy;
}

void Gatherer::gather_ahead(uint64_t in_use_bytes) {
  const uint64_t depth_bytes = core_.prefetcher.depth_bytes();
  // Copies on the device cannot be evicted, so they take only a share of it.
  const uint64_t device_bytes =
      exchange_.on_device() ? std::min(depth_bytes, core_.device()->replicas.budget_bytes() / 4)
                            : depth_bytes;
  while (ahead_.size() < kMaxAhead) {
    const auto symbol = order_.upcoming(ahead_.size());
    if (!symbol) return;
    Known& known = known_[*symbol];
    const SharePtr share = known.share.lock();
    CopyPtr copy = current_copy(known);
    if (!copy && share && !share->removed) {
      const uint64_t most_bytes =
          in_use_bytes + (known.tier == Tier::kDevice ? device_bytes : depth_bytes);
      if (copy_bytes_ + share->slice(known.range).bytes() > most_bytes) return;
      known.copy = copy = fetch({share, Slice::kValues, known.range}, known.tier).value_or(nullptr);
      known.epoch = epoch_;
    }
    ahead_.push_back(std::move(copy));
  }
}

absl::Status Gatherer::await(const Copy& copy, Stalls& stalls) {
  return copy.requested_ ? exchange_.await(copy, stalls) : absl::OkStatus();
}

void Gatherer::drop_copies() {
  const MutexLock lock(mutex_);
  ahead_.clear();
  ++epoch_;
}

void Gatherer::forget(Share& share) {
  const MutexLock lock(mutex_);
  share.removed = true;
  for (CopyPtr& copy : ahead_) {
    if (copy && copy->source.share.get() == &share) copy = nullptr;
  }
}

void Gatherer::begin_phase(TensorId optimizer) {
  const MutexLock lock(mutex_);
  order_.end_phase(static_cast<uint64_t>(optimizer));
  gather_ahead(0);
}

}  // namespace spillway::engine
