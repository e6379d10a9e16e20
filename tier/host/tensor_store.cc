#include "tier/host/tensor_store.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/machine.h"
#include "core/notice.h"
#include "core/sizes.h"
#include "core/status.h"
#include "core/telemetry/usage_by_name.h"
#include "core/threads.h"
#include "tier/host/refusal.h"

namespace spillway::tier {

Buffer::~Buffer() { store_.destroy(*this); }

std::span<Chunk> Buffer::chunks_of(uint64_t offset_bytes, uint64_t bytes) {
  if (bytes == 0) return {};
  if (pack_ != nullptr) return {&pack_->chunk, 1};
  const uint64_t chunk_bytes = store_.settings_.chunk_bytes;
  const uint64_t first = offset_bytes / chunk_bytes;
  return std::span(chunks_).subspan(first, divide_up(offset_bytes + bytes, chunk_bytes) - first);
}

std::span<Chunk> Buffer::chunks_within(uint64_t offset_bytes, uint64_t bytes) {
  const uint64_t chunk_bytes = store_.settings_.chunk_bytes;
  const uint64_t first = divide_up(offset_bytes, chunk_bytes);
  const uint64_t end = std::min<uint64_t>(
      chunks_.size(),
      offset_bytes + bytes == bytes_ ? chunks_.size() : (offset_bytes + bytes) / chunk_bytes);
  return first < end ? std::span(chunks_).subspan(first, end - first) : std::span<Chunk>();
}

Reservation::Reservation(TensorStore& store, Role role, uint64_t bytes)
    : store_(store), role_(role), bytes_(bytes) {
  store_.announce(role_, bytes_, 1);
}

Reservation::~Reservation() { store_.announce(role_, bytes_, -1); }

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
  if (!is_held(request_.tenure)) length = std::min(length, chunk_bytes - within);
  return {store_->cache_->memory_of(pinned.buffer->chunks_of(position, 1).front()) + within,
          length};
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
  SPILLWAY_ASSIGN_OR_RETURN(store->arena_,
                            Arena::create(settings.frames() * settings.chunk_bytes,
                                          settings.elastic() ? settings.chunk_bytes : 0));

  Stats& constants = store->constants_;
  constants.chunk_bytes = settings.chunk_bytes;
  constants.io_backend = queue->name();
  constants.direct_io = std::ranges::all_of(disk->files(), &io::FileRef::direct);
  if (!config.trace.empty()) store->trace_ = std::make_shared<TraceLog>();
  store->cache_ = std::make_unique<ChunkCache>(settings, store->arena_->memory(), std::move(disk),
                                               std::move(queue), store->trace_.get());
  SPILLWAY_RETURN_IF_ERROR(store->cache_->mover().launch());
  if (!settings.elastic()) store->cache_->mover().set_memory(store->arena_->memory());
  store->limit_ = std::make_unique<HostLimit>(store->settings_, *store->cache_);
  SPILLWAY_RETURN_IF_ERROR(store->limit_->make_way(0));
  return store;
}

TensorStore::~TensorStore() {
  if (!cache_ || cache_->mover().stop(settings_.config.io_timeout)) return;
  pinned_ranges_.reset(nullptr, {}, 0);
  notice("a drive has not answered, so the host budget stays in use until it does");
  const auto end = [cache = cache_.release(), arena = arena_.release(), device = device_,
                    trace = trace_] {
    delete cache;
    delete arena;
  };
  if (auto thread = try_start_thread("spillway-end", end); thread.ok()) thread->detach();
}

absl::StatusOr<std::span<std::byte>> TensorStore::attach(std::shared_ptr<PageLocker> device,
                                                         uint64_t staging_chunks) {
  // Pages that a device has pinned cannot be given back, so an elastic budget ends here.
  SPILLWAY_RETURN_IF_ERROR(limit_->settle());
  const uint64_t frames = cache_->size().frames;
  const uint64_t chunk_bytes = settings_.chunk_bytes;
  absl::Status status;
  if (frames < kWorkingChunks + staging_chunks) {
    status = absl::ResourceExhaustedError(absl::StrCat(
        "the host budget is ", format_bytes(limit_->budget_bytes()), "; set host_budget to ",
        format_at_least((kWorkingChunks + staging_chunks) * chunk_bytes), " or more"));
  } else {
    status = cache_->confine(staging_chunks, frames - staging_chunks, /*unpinned=*/false, [] {});
  }
  SPILLWAY_RETURN_IF_ERROR(annotate(status, "cannot set host memory aside for the device"));
  device_ = std::move(device);
  // The staging memory is pinned by itself, since it stays in use while the budget changes.
  const std::span<std::byte> staging = arena_->memory().first(staging_chunks * chunk_bytes);
  const absl::Status pinned = arena_->pin_for(*device_, staging.size());
  const std::span<std::byte> rest =
      arena_->memory().first(frames * chunk_bytes).subspan(staging.size());
  pinned.ok() ? pinned_ranges_.reset(device_.get(), rest, chunk_bytes) : notice_unpinned(pinned);
  // A lease that is open already may lie anywhere.
  if (pinned.ok() && cache_->has_leases()) pinned_ranges_.cover(rest);
  return staging;
}

// Without a device the cache becomes elastic, so that no lease is ever in the way. Pages that a
// device has pinned cannot be given back one by one.
absl::Status TensorStore::set_host_budget(uint64_t bytes) {
  SPILLWAY_RETURN_IF_ERROR(limit_->check_budget(bytes));
  if (device_) SPILLWAY_RETURN_IF_ERROR(limit_->check_pinned(bytes));
  const uint64_t chunk_bytes = settings_.chunk_bytes;
  const uint64_t frames = bytes / chunk_bytes;
  SPILLWAY_RETURN_IF_ERROR(arena_->grow_to(frames * chunk_bytes));
  arena_->allow_release(chunk_bytes);
  cache_->mover().set_memory({});
  if (!device_) {
    cache_->make_elastic(frames);
    return limit_->set_budget(bytes);
  }
  const uint64_t staging = cache_->size().withdrawn;
  SPILLWAY_RETURN_IF_ERROR(cache_->confine(staging, frames - staging, /*unpinned=*/true, [&] {
    if (!pinned_ranges_.has_device()) return;
    const std::span<std::byte> all = arena_->memory().first(frames * chunk_bytes);
    pinned_ranges_.reset(device_.get(), all.subspan(staging * chunk_bytes), chunk_bytes);
  }));
  cache_->mover().set_memory(arena_->memory().first(frames * chunk_bytes));
  return limit_->set_budget(bytes);
}

absl::Status TensorStore::with_room(absl::FunctionRef<absl::Status()> attempt) {
  absl::Status status = attempt();
  if (!absl::IsResourceExhausted(status)) return status;
  await_work_();
  status = attempt();
  // Even if there is nothing to free, another thread may just have freed it.
  for (bool freed = true; absl::IsResourceExhausted(status) && freed; status = attempt())
    freed = free_spare_(Tier::kDisk);
  return status;
}

absl::Status TensorStore::reserve() {
  return with_room([this] { return cache_->reserve(); });
}

absl::Status TensorStore::set_kept(Buffer& buffer, bool kept) {
  return with_room([&] {
    const MutexLock lock(mutex_);
    if (kept == buffer.kept_) return absl::OkStatus();
    SPILLWAY_RETURN_IF_ERROR(cache_->keep(buffer.chunks_of(0, buffer.bytes_), kept));
    buffer.kept_ = kept;
    return absl::OkStatus();
  });
}

TensorStore::Pool& TensorStore::pool_of(const Buffer& buffer) {
  const std::tuple key(buffer.role_, buffer.tiny_, buffer.family_);
  if (const auto pool = pools_.find(key); pool != pools_.end()) return pool->second;
  return pools_.emplace(key, Pool{Packer(settings_.chunk_bytes)}).first->second;
}

BufferPtr TensorStore::make_buffer(Role role, uint64_t bytes, NamePtr name, Family family) {
  BufferPtr buffer(new Buffer(*this, role, bytes, std::move(name), family));
  const bool in_place = buffer->is_in_place();
  const bool spare = family != kEssential && !in_place;
  const uint64_t chunk_bytes = settings_.chunk_bytes;
  const MutexLock lock(mutex_);
  buffers_.insert(buffer.get());
  if (role == Role::kActivation) {
    most_activation_chunks_ =
        std::max(most_activation_chunks_, activations_.add(bytes, 1, chunk_bytes));
  }
  if (!is_packed(bytes, chunk_bytes)) {
    // Gradients and optimizer state are worked on a piece at a time, wherever their chunks are.
    const bool leased_whole = !spare && (role == Role::kParameter || role == Role::kActivation);
    const uint64_t count = divide_up(bytes, chunk_bytes);
    buffer->chunks_.reserve(count);
    for (uint64_t i = 0; i < count; ++i) {
      const uint64_t used = std::min(chunk_bytes, bytes - i * chunk_bytes);
      buffer->chunks_.push_back({.role = role,
                                 .bytes = static_cast<uint32_t>(round_up(used, io::kAlignment)),
                                 .before = static_cast<uint32_t>(leased_whole ? i : 0),
                                 .behind = static_cast<uint32_t>(leased_whole ? count - 1 - i : 0),
                                 .smallest_tensor_bytes = bytes,
                                 .spare = spare,
                                 .in_place = in_place});
    }
    cache_->add(buffer->chunks_);
    return buffer;
  }

  buffer->tiny_ = bytes < cache_->thresholds().min_spill_size.count();
  buffer->untouched_ = true;
  Pool& pool = pool_of(*buffer);
  buffer->place_ = pool.packer.take(bytes);
  Pack& pack = pool.packs[buffer->place_.pack];
  if (pack.next_uses.empty()) {
    pack.chunk = {.role = role,
                  .bytes = static_cast<uint32_t>(chunk_bytes),
                  .smallest_tensor_bytes = bytes,
                  .spare = spare,
                  .in_place = in_place};
    cache_->add({&pack.chunk, 1});
  } else {
    cache_->note_tenant(pack.chunk, bytes);
  }
  pack.next_uses.insert(buffer->next_use_);
  buffer->pack_ = &pack;
  return buffer;
}

void TensorStore::destroy(Buffer& buffer) {
  {
    const MutexLock lock(mutex_);
    buffers_.erase(&buffer);
    if (buffer.lazy_copy_) {
      Buffer& source = *buffer.lazy_copy_->source;
      std::erase_if(source.copies_, [](const auto& each) { return each.expired(); });
      source.owes_copies_ = !source.copies_.empty();
    }
    if (buffer.role_ == Role::kActivation)
      activations_.add(buffer.bytes_, -1, settings_.chunk_bytes);
    if (buffer.kept_) cache_->keep(buffer.chunks_of(0, buffer.bytes_), false).IgnoreError();
  }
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
      if (buffer.is_in_place()) leave_pack_in_place(buffer);
      rank(pack);
      return;
    }
    emptied = pool.packs.extract(buffer.place_.pack);
  }
  cache_->remove({&pack.chunk, 1});  // may wait for a transfer
}

void TensorStore::announce(Role role, uint64_t bytes, int count) {
  const MutexLock lock(mutex_);
  cache_->announce(role, announced_[role].add(bytes, count, settings_.chunk_bytes));
}

absl::Status TensorStore::reserve_for_activations() {
  return with_room([this] {
    const MutexLock lock(mutex_);
    // Smaller ones may be the first to need packs.
    if (most_activation_chunks_ > 0)
      cache_->announce(Role::kActivation, most_activation_chunks_ + 2);
    absl::Status status = cache_->reserve();
    if (!status.ok()) cache_->announce(Role::kActivation, 0);
    return status;
  });
}

absl::Status TensorStore::check_fits(std::span<const uint64_t> buffer_bytes) const {
  const ChunkCache::Size size = cache_->size();
  Refusal alone{.withdrawn_chunks = size.withdrawn};
  for (const uint64_t bytes : buffer_bytes) {
    alone.wanted_chunks += divide_up(bytes, settings_.chunk_bytes);
  }
  const uint64_t needed = alone.total_chunks();
  if (needed <= size.frames + size.withdrawn || limit_->make_room_for(needed))
    return absl::OkStatus();
  return explain_refusal(alone, buffer_bytes);
}

absl::Status TensorStore::explain_refusal(const Refusal& refusal,
                                          std::span<const uint64_t> range_bytes) const {
  const ChunkCache::Size size = cache_->size();
  const uint64_t needed = refusal.total_chunks();
  Settings present = settings_;
  present.host_budget_bytes = limit_->budget_bytes();
  if (settings_.elastic() && !(limit_->has_budget() && needed > present.frames())) {
    if (size.resident && needed > size.frames) {
      return limit_->refusal(std::reduce(range_bytes.begin(), range_bytes.end()), needed);
    }
    present.host_budget_bytes = (size.frames + size.withdrawn) * settings_.chunk_bytes;
  }
  return explain(present, refusal, range_bytes);
}

PinRequest TensorStore::request_for(std::span<const Extent> extents, Tenure tenure) const {
  PinRequest request{.tenure = tenure};
  for (const auto& [buffer, offset, bytes, access] : extents) {
    const std::span<Chunk> chunks = buffer->chunks_of(offset, bytes);
    if (is_held(tenure) && chunks.size() > 1) request.runs.push_back(chunks);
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
  for (const Extent& extent : extents) {
    if (extent.buffer->lazy_copy_) SPILLWAY_RETURN_IF_ERROR(complete_copy(extent, stalls));
    if (extent.access != Access::kRead) SPILLWAY_RETURN_IF_ERROR(make_writable(*extent.buffer));
    if (extent.access != Access::kRead && extent.buffer->owes_copies_)
      SPILLWAY_RETURN_IF_ERROR(pay_copies(extent, stalls));
  }
  return pin_as_is(extents, tenure, stalls);
}

absl::StatusOr<Pin> TensorStore::pin_as_is(std::span<const Extent> extents, Tenure tenure,
                                           Stalls& stalls) {
  Pin pin;
  pin.request_ = request_for(extents, tenure);
  limit_->watch();
  if (trace_ && trace_->sample_is_due()) {
    const Stats now = stats();
    trace_->sample("host", now.host.bytes_by_role, now.host.budget_bytes);
    trace_->sample("disk", now.disk.bytes_by_role, now.disk.used_bytes);
  }
  std::optional<Refusal> refusal;
  do {
    absl::StatusOr<std::optional<Refusal>> outcome = cache_->pin(pin.request_, stalls);
    if (absl::IsResourceExhausted(outcome.status()) && cache_->lacks_reservation(pin.request_)) {
      SPILLWAY_RETURN_IF_ERROR(reserve());
      outcome = cache_->pin(pin.request_, stalls);
    }
    SPILLWAY_ASSIGN_OR_RETURN(refusal, std::move(outcome));
  } while (refusal && (limit_->make_room_for(refusal->total_chunks()) || free_spare_(Tier::kHost)));
  if (refusal) {
    std::vector<uint64_t> range_bytes;
    for (const Extent& extent : extents) range_bytes.push_back(extent.bytes);
    return explain_refusal(*refusal, range_bytes);
  }
  pin.store_ = this;
  pin.extents_.assign(extents.begin(), extents.end());
  if (is_held(tenure) && pinned_ranges_.has_device()) {
    for (size_t i = 0; i < extents.size(); ++i) pinned_ranges_.cover(pin.bytes(i));
  }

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
  next_uses.erase(next_uses.find(std::exchange(buffer.next_use_, next_use)));
  next_uses.insert(next_use);
  rank(*buffer.pack_);
}

void TensorStore::expect_unwritten(const Extent& extent, Tick next_use) {
  Buffer& buffer = *extent.buffer;
  if (buffer.pack_ != nullptr) return;
  cache_->expect(buffer.chunks_of(extent.offset_bytes, extent.bytes), next_use, &needs_write);
}

void TensorStore::rank(Pack& pack) {
  const Tick now = now_;
  auto nearest = pack.next_uses.lower_bound(now);
  if (nearest == pack.next_uses.end() ||
      (nearest != pack.next_uses.begin() && now - *std::prev(nearest) < *nearest - now)) {
    --nearest;
  }
  if (std::exchange(pack.rank, *nearest) != *nearest) cache_->expect({&pack.chunk, 1}, *nearest);
}

uint64_t TensorStore::prefetch(const Extent& extent, Tick next_use) {
  expect(extent, next_use);
  return cache_->prefetch(extent.buffer->chunks_of(extent.offset_bytes, extent.bytes));
}

Stats TensorStore::stats() const {
  Stats stats = constants_;
  stats.pinned_bytes = arena_->pinned_bytes() + pinned_ranges_.bytes();
  cache_->report(stats);
  if (!settings_.elastic()) stats.host.budget_bytes = limit_->budget_bytes();
  return stats;
}

uint64_t TensorStore::resident_bytes() const {
  const std::optional<uint64_t> frames = cache_->size().resident;
  return frames ? *frames * settings_.chunk_bytes : arena_->resident_bytes();
}

MemoryReport TensorStore::memory_report() const {
  const Stats now = stats();
  MemoryReport report{.host = {now.host}, .disk = {now.disk}};
  report.host.limit_bytes = settings_.host_limit_bytes;
  report.host.outside_bytes = minus_or_zero(spillway::resident_bytes(), resident_bytes());
  const MutexLock lock(mutex_);
  for (const Tier tier : {Tier::kHost, Tier::kDisk}) {
    UsageByName usage;
    for (Buffer* buffer : buffers_) {
      const std::span<const Chunk> chunks = buffer->chunks_of(0, buffer->bytes_);
      if (buffer->untouched_) continue;
      usage.add(buffer->name_->get(), buffer->role_,
                std::min(buffer->bytes_, cache_->bytes_in(tier, chunks)));
    }
    (tier == Tier::kHost ? report.host : report.disk).largest = usage.largest();
  }
  return report;
}

}  // namespace spillway::tier
