#include "tier/tensor_store.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/notice.h"
#include "core/sizes.h"
#include "core/status.h"
#include "tier/refusal.h"

namespace spillway::tier {

Buffer::~Buffer() { store_.destroy(*this); }

std::span<Chunk> Buffer::chunks_of(uint64_t offset_bytes, uint64_t bytes) {
  if (bytes == 0) return {};
  if (pack_ != nullptr) return {&pack_->chunk, 1};
  const uint64_t chunk_bytes = store_.settings_.chunk_bytes;
  const uint64_t first = offset_bytes / chunk_bytes;
  return std::span(chunks_).subspan(first, divide_up(offset_bytes + bytes, chunk_bytes) - first);
}

Pin::Pin(Pin&& other) noexcept
    : store_(std::exchange(other.store_, nullptr)),
      extents_(std::move(other.extents_)),
      request_(std::move(other.request_)) {}

Pin::~Pin() {
  if (store_ != nullptr) store_->cache_->unpin(request_);
}

std::span<std::byte> Pin::bytes(size_t extent, uint64_t offset_bytes) const {
  const Extent& pinned = extents_[extent];
  uint64_t length = pinned.bytes - offset_bytes;
  if (length == 0) return {};
  const uint64_t position = pinned.offset_bytes + offset_bytes;
  const uint64_t chunk_bytes = store_->settings_.chunk_bytes;
  const uint64_t within = pinned.buffer->place_.offset_bytes + position % chunk_bytes;
  if (request_.tenure == Tenure::kBrief) length = std::min(length, chunk_bytes - within);
  return {store_->cache_->memory_of(pinned.buffer->chunks_of(position, 1).front()) + within,
          length};
}

// A chunk that the extent only partly covers may have another writer.
void Pin::seal() const {
  const uint64_t chunk_bytes = store_->settings_.chunk_bytes;
  absl::InlinedVector<Chunk*, kWorkingChunks> written;
  for (const auto& [buffer, offset, bytes, access] : extents_) {
    if (access == Access::kRead || buffer->pack_ != nullptr) continue;
    const uint64_t end = offset + bytes;
    const uint64_t last = end == buffer->bytes_ ? buffer->chunks_.size() : end / chunk_bytes;
    for (uint64_t i = divide_up(offset, chunk_bytes); i < last; ++i)
      written.push_back(&buffer->chunks_[i]);
  }
  if (!written.empty()) store_->cache_->seal(written);
}

absl::StatusOr<std::unique_ptr<TensorStore>> TensorStore::create(const Settings& settings,
                                                                 const Seams& seams) {
  const Config& config = settings.config;
  std::unique_ptr<TensorStore> store(new TensorStore(settings));
  std::optional<uint64_t> disk_budget;
  if (config.disk_budget) disk_budget = config.disk_budget->count();

  SPILLWAY_ASSIGN_OR_RETURN(
      auto disk, io::SpillSpace::open(config.spill_dirs, settings.chunk_bytes, disk_budget));
  SPILLWAY_ASSIGN_OR_RETURN(
      auto queue, io::make_queue({config.io_backend, disk->files(), settings.queue_depth}));
  if (seams.wrap_queue) queue = seams.wrap_queue(std::move(queue));
  SPILLWAY_ASSIGN_OR_RETURN(store->arena_, Arena::create(settings.frames() * settings.chunk_bytes));

  Stats& constants = store->constants_;
  constants.host.budget_bytes = settings.host_budget_bytes;
  constants.disk.budget_bytes = disk_budget.value_or(0);
  constants.chunk_bytes = settings.chunk_bytes;
  constants.io_backend = queue->name();
  constants.direct_io = std::ranges::all_of(disk->files(), &io::FileRef::direct);
  store->cache_ = std::make_unique<ChunkCache>(settings, store->arena_->memory(), std::move(disk),
                                               std::move(queue));
  return store;
}

absl::StatusOr<AttachedDevice> TensorStore::attach_device(int index, uint64_t staging_chunks) {
  SPILLWAY_ASSIGN_OR_RETURN(auto device, open_device(index));
  SPILLWAY_ASSIGN_OR_RETURN(const DeviceMemory card, device->memory());
  SPILLWAY_RETURN_IF_ERROR(
      annotate(cache_->withdraw(staging_chunks), "cannot set host memory aside for the device"));
  device_ = std::move(device);
  if (const absl::Status pinned = arena_->pin_for(*device_); !pinned.ok()) {
    notice(
        "the host budget cannot be pinned, so copies to and from the device are slower; lower "
        "host_budget. " +
        std::string(pinned.message()));
  }
  return AttachedDevice{device_.get(), card.total_bytes,
                        arena_->memory().last(staging_chunks * settings_.chunk_bytes)};
}

TensorStore::Pool& TensorStore::pool_of(const Buffer& buffer) {
  const std::pair key(buffer.role_, buffer.tiny_);
  if (const auto pool = pools_.find(key); pool != pools_.end()) return pool->second;
  return pools_.emplace(key, Pool{Packer(settings_.chunk_bytes)}).first->second;
}

std::shared_ptr<Buffer> TensorStore::make_buffer(Role role, uint64_t bytes) {
  std::shared_ptr<Buffer> buffer(new Buffer(*this, role, bytes));
  const uint64_t chunk_bytes = settings_.chunk_bytes;
  if (!is_packed(bytes)) {
    // Gradients and optimizer state are worked on a piece at a time, wherever their chunks are.
    const bool leased_whole = role == Role::kParameter || role == Role::kActivation;
    const uint64_t count = divide_up(bytes, chunk_bytes);
    buffer->chunks_.reserve(count);
    for (uint64_t i = 0; i < count; ++i) {
      const uint64_t used = std::min(chunk_bytes, bytes - i * chunk_bytes);
      buffer->chunks_.push_back({.role = role,
                                 .bytes = static_cast<uint32_t>(round_up(used, io::kAlignment)),
                                 .before = static_cast<uint32_t>(leased_whole ? i : 0),
                                 .behind = static_cast<uint32_t>(leased_whole ? count - 1 - i : 0),
                                 .smallest_tensor_bytes = bytes});
    }
    cache_->add(buffer->chunks_);
    return buffer;
  }

  buffer->tiny_ = bytes < cache_->thresholds().min_spill_size.count();
  buffer->untouched_ = true;
  const MutexLock lock(mutex_);
  Pool& pool = pool_of(*buffer);
  buffer->place_ = pool.packer.take(bytes);
  Pack& pack = pool.packs[buffer->place_.pack];
  if (pack.next_uses.empty()) {
    pack.chunk = {
        .role = role, .bytes = static_cast<uint32_t>(chunk_bytes), .smallest_tensor_bytes = bytes};
    cache_->add({&pack.chunk, 1});
  } else {
    cache_->note_tenant(pack.chunk, bytes);
  }
  pack.next_uses.insert(buffer->next_use_);
  buffer->pack_ = &pack;
  return buffer;
}

void TensorStore::destroy(Buffer& buffer) {
  if (buffer.pack_ == nullptr) {
    cache_->remove(buffer.chunks_);
    return;
  }
  Pack& pack = *buffer.pack_;
  decltype(Pool::packs)::node_type emptied;
  {
    const MutexLock lock(mutex_);
    pack.next_uses.erase(pack.next_uses.find(buffer.next_use_));
    Pool& pool = pool_of(buffer);
    if (!pool.packer.give_back(buffer.place_, buffer.bytes_)) {
      cache_->expect({&pack.chunk, 1}, *pack.next_uses.begin());
      return;
    }
    emptied = pool.packs.extract(buffer.place_.pack);
  }
  cache_->remove({&pack.chunk, 1});  // may wait for a transfer
}

void TensorStore::announce(Role role, uint64_t bytes, int count) {
  const MutexLock lock(mutex_);
  Announced& announced = announced_[role];
  if (is_packed(bytes)) {
    announced.packed_bytes += count * static_cast<int64_t>(round_up(bytes, Packer::kAlignment));
  } else {
    announced.chunks += count * static_cast<int64_t>(divide_up(bytes, settings_.chunk_bytes));
  }
  // In each of the role's two pools, every pack but one is more than half full.
  const uint64_t packs =
      announced.packed_bytes == 0 ? 0 : 2 * announced.packed_bytes / settings_.chunk_bytes + 2;
  cache_->announce(role, announced.chunks + packs);
}

absl::Status TensorStore::check_fits(std::span<const uint64_t> buffer_bytes) const {
  Refusal alone{.withdrawn_chunks = cache_->withdrawn()};
  for (const uint64_t bytes : buffer_bytes) {
    alone.wanted_chunks += divide_up(bytes, settings_.chunk_bytes);
  }
  if (alone.wanted_chunks + alone.withdrawn_chunks + kWorkingChunks <= settings_.frames())
    return absl::OkStatus();
  return explain(settings_, alone, buffer_bytes);
}

PinRequest TensorStore::request_for(std::span<const Extent> extents, Tenure tenure) const {
  PinRequest request{.tenure = tenure};
  for (const auto& [buffer, offset, bytes, access] : extents) {
    const std::span<Chunk> chunks = buffer->chunks_of(offset, bytes);
    if (tenure == Tenure::kHeld && chunks.size() > 1) request.runs.push_back(chunks);
    uint64_t begin = offset / settings_.chunk_bytes * settings_.chunk_bytes;
    for (Chunk& chunk : chunks) {
      const uint64_t end = std::min(begin + settings_.chunk_bytes, buffer->bytes_);
      const bool covered = buffer->pack_ == nullptr && offset <= begin && end <= offset + bytes;
      const bool needs_old_bytes = (access == Access::kOverwrite && !covered) || buffer->untouched_;
      request.needs.push_back({&chunk, needs_old_bytes ? Access::kWrite : access});
      begin = end;
    }
  }

  // Extents can share a pack or overlap. Each chunk is needed once, for all that they do to it.
  auto& needs = request.needs;
  std::ranges::sort(needs, {}, &PinRequest::Need::chunk);
  size_t kept = 0;
  for (const auto& need : needs) {
    if (kept == 0 || needs[kept - 1].chunk != need.chunk) {
      needs[kept++] = need;
    } else if (needs[kept - 1].access != need.access) {
      needs[kept - 1].access = Access::kWrite;
    }
  }
  needs.resize(kept);

  auto& runs = request.runs;
  std::ranges::sort(runs, {}, [](std::span<Chunk> run) { return run.data(); });
  kept = 0;
  for (const std::span<Chunk> run : runs) {
    if (kept > 0 && std::less{}(run.data(), std::to_address(runs[kept - 1].end()))) {
      std::span<Chunk>& last = runs[kept - 1];
      last = {last.data(), std::max(std::to_address(last.end()), std::to_address(run.end()))};
    } else {
      runs[kept++] = run;
    }
  }
  runs.resize(kept);
  return request;
}

absl::StatusOr<Pin> TensorStore::pin(std::span<const Extent> extents, Tenure tenure,
                                     Stalls& stalls) {
  Pin pin;
  pin.request_ = request_for(extents, tenure);
  SPILLWAY_ASSIGN_OR_RETURN(const auto refusal, cache_->pin(pin.request_, stalls));
  if (refusal) {
    std::vector<uint64_t> range_bytes;
    for (const Extent& extent : extents) range_bytes.push_back(extent.bytes);
    return explain(settings_, *refusal, range_bytes);
  }
  pin.store_ = this;
  pin.extents_.assign(extents.begin(), extents.end());

  for (const Extent& extent : extents) {
    Buffer& buffer = *extent.buffer;
    if (extent.bytes == 0 || !buffer.untouched_) continue;
    const MutexLock lock(mutex_);
    if (!buffer.untouched_) continue;
    std::memset(cache_->memory_of(buffer.pack_->chunk) + buffer.place_.offset_bytes, 0,
                buffer.bytes_);
    buffer.untouched_ = false;
  }
  return pin;
}

void TensorStore::expect(const Extent& extent, Tick next_use) {
  Buffer& buffer = *extent.buffer;
  if (buffer.pack_ == nullptr) {
    cache_->expect(buffer.chunks_of(extent.offset_bytes, extent.bytes), next_use);
    return;
  }
  const MutexLock lock(mutex_);
  auto& next_uses = buffer.pack_->next_uses;
  const Tick earliest = *next_uses.begin();
  next_uses.erase(next_uses.find(std::exchange(buffer.next_use_, next_use)));
  next_uses.insert(next_use);
  if (*next_uses.begin() != earliest) cache_->expect({&buffer.pack_->chunk, 1}, *next_uses.begin());
}

uint64_t TensorStore::prefetch(const Extent& extent, Tick next_use) {
  expect(extent, next_use);
  return cache_->prefetch(extent.buffer->chunks_of(extent.offset_bytes, extent.bytes));
}

Stats TensorStore::stats() const {
  Stats stats = constants_;
  stats.pinned_bytes = arena_->pinned_bytes();
  cache_->report(stats);
  return stats;
}

}  // namespace spillway::tier
