#include "engine/schedule/schedule.h"

namespace spillway::engine {
namespace {

// A gradient's last use is its update, which is due when its weights are next needed.
UseOrder::Symbol sequel_of(UseOrder::Symbol symbol) { return symbol & ~kGradientBit; }

// Assigning costs two atomic operations, and the target is nearly always the same.
template <typename T>
void follow(std::weak_ptr<T>& known, const std::shared_ptr<T>& used) {
  if (known.owner_before(used) || used.owner_before(known)) known = used;
}

}  // namespace

Schedule::Schedule(tier::TensorStore& store, const tier::OptionalDevice& device)
    : store_(store), device_(device) {
  update_depths();
}

UseOrder::Symbol Schedule::symbol_for(UseKey key, const Use& use) {
  const auto& [buffer, offset_bytes, bytes, access] = use.extent;
  if (const uint64_t start = use.on_device ? offset_bytes : use.gather.elements.begin; start > 0) {
    auto& numbers = tiles_[key.tensor];
    return symbol_of(key) + kTileBit +
           numbers.try_emplace(start, numbers.size()).first->second % kGradientBit;
  }
  const uint64_t chunk_bytes = store_.settings().chunk_bytes;
  const UseOrder::Symbol symbol = symbol_of(key) + offset_bytes / chunk_bytes;
  if (buffer && buffer->bytes() > chunk_bytes) {
    // Parts that it covers would give its chunks other ranks.
    const uint64_t end = offset_bytes + bytes;
    forget_between(symbol + 1,
                   symbol_of(key) + (end == buffer->bytes() ? kGradientBit : end / chunk_bytes));
  }
  return symbol;
}

Schedule::Next Schedule::use(UseKey key, const Use& use) {
  const MutexLock lock(mutex_);
  if (const std::optional<Next> next = use_routed(key, use)) return *next;
  if (!in_block_) end_visits();
  return use_known(symbol_for(key, use), use);
}

// After its last use a gradient only waits to be freed. What is on the drive already leaves first.
// The rest costs a write and no read, so it leaves next, before weights and state that cost both.
void Schedule::use_gradient(UseKey key, const tier::Extent& extent) {
  if (own_steps_ == 0 || !key.gradient) return;
  const MutexLock lock(mutex_);
  const UseOrder::Symbol symbol = symbol_for(key, {extent});
  const bool is_last = ++known_[symbol].own_uses >= known_[symbol].usual_own_uses;
  use_known(symbol, {extent});
  if (is_last) store_.expect_unwritten(extent, next_step());
}

Schedule::Next Schedule::use_known(UseOrder::Symbol symbol, const Use& use) {
  Known& known = known_[symbol];
  if (!known.held) record(symbol, use, known);
  if (known.held) known.copy = use.copy;
  latest_next_use_ = known.next_use;
  if (use.extent.buffer) describe(known, use);
  const Next next{known.next_use, host_rank(known)};
  const tier::Outlook outlook = take_outlook(use, known.held ? now() : known.next_use);
  if (use.extent.buffer && !(use.on_device && outlook.all_fit))
    rank_on_host(known, use.scan_follows);
  fetch_ahead(outlook);
  return next;
}

void Schedule::record(UseOrder::Symbol symbol, const Use& use, Known& known) {
  if (order_.use(symbol)) {
    for (ReadAhead* window : {&reads_, &uploads_, &gathers_}) window->pop();
    if (!gathered_.empty()) gathered_.pop_front();
  } else {
    clear_windows();
  }
  has_gathered_ |= use.gather.tensor != nullptr;
  known.next_use = order_.next_use(sequel_of(symbol));
  store_.set_now(order_.now());

  const uint64_t bytes = std::max(use.extent.bytes, use.gather.bytes);
  if (!use.extent.buffer || !block_has_room(bytes, use.on_device ? Tier::kDevice : use.gather.tier))
    return;
  known.held = true;
  held_.push_back(symbol);
  held_bytes_ += bytes;
  held_copy_bytes_ += use.gather.bytes;
}

bool Schedule::block_has_room(uint64_t bytes, Tier tier) const {
  return in_block_ && 2 * (held_bytes_ + bytes) <= (tier == Tier::kDevice
                                                        ? device_.get()->replicas.budget_bytes()
                                                        : store_.usual_bytes());
}

// What has been uploaded or gathered is held where that has put it.
bool Schedule::is_held_on_host(const Known& known) {
  return known.held && known.on_device.expired() && known.gather.tensor == nullptr;
}

// A step of the caller's own frees no gradient as it goes, so one that stayed in place of weights
// or state would be in their way twice. It ranks behind them, but for the time between its uses.
Tick Schedule::host_rank(const Known& known) const {
  if (is_held_on_host(known)) return now();
  const bool gives_way = known.usual_own_uses > 0 && known.next_use != tier::kNever &&
                         (known.own_uses == 0 || known.own_uses >= known.usual_own_uses);
  return known.next_use + (gives_way ? cycle() : 0);
}

void Schedule::set_in_block(bool in_block) {
  const MutexLock lock(mutex_);
  release_held();
  in_block_ = in_block;
}

void Schedule::release_held() {
  end_visits();
  for (const UseOrder::Symbol symbol : held_) {
    const auto found = known_.find(symbol);
    if (found == known_.end()) continue;
    Known& known = found->second;
    known.held = false;
    known.copy = nullptr;
    rank_on_host(known);
    if (const tier::Region region = known.region(); region.tensor)
      device_.get()->replicas.expect(region.key(), now(), known.next_use);
  }
  held_.clear();
  held_copy_bytes_ = held_bytes_ = 0;
}

Schedule::Next Schedule::describe_last_use(UseKey key, const Use& use) {
  const MutexLock lock(mutex_);
  const auto known = known_.find(symbol_of(key));
  if (known == known_.end()) return {};
  describe(known->second, use);
  rank_on_host(known->second, use.scan_follows);
  return {known->second.next_use};
}

Schedule::Next Schedule::next_without_record(uint64_t bytes) const {
  const MutexLock lock(mutex_);
  const bool holds = in_block_ && 2 * bytes <= store_.usual_bytes();
  return {latest_next_use_, holds ? now() : latest_next_use_};
}

void Schedule::describe(Known& known, const Use& use) {
  follow(known.buffer, use.extent.buffer);
  known.offset_bytes = use.extent.offset_bytes;
  known.bytes = use.extent.bytes;
  follow(known.on_device, use.on_device);
  known.gather = use.gather;
  known.only_overwritten &= use.extent.access == Access::kOverwrite;
}

void Schedule::rank_on_host(const Known& known, bool scan_follows) const {
  // While everything stays on the device, its uses there mean nothing to the host.
  if (!known.on_device.expired() && device_.get()->replicas.all_fit()) return;
  tier::Extent extent = known.extent();
  if (!extent.buffer) return;
  // The chunk in which a gathered part ends is still needed for the part after it.
  if (const uint64_t end = extent.offset_bytes + extent.bytes;
      known.gather.tensor != nullptr && end < extent.buffer->bytes()) {
    extent.bytes = minus_or_zero(extent.bytes, end % store_.settings().chunk_bytes);
  }
  store_.expect(extent, scan_follows ? now() : host_rank(known));
}

tier::Outlook Schedule::take_outlook(const Use& use, Tick next_use) const {
  tier::DeviceTier* const device = device_.get();
  if (device == nullptr) return {};
  std::optional<tier::Region::Key> key;
  if (use.on_device) key = {use.on_device->id, use.extent.offset_bytes, use.extent.bytes};
  return device->replicas.take_outlook(key, now(), next_use);
}

void Schedule::clear_windows() {
  for (ReadAhead* window : {&reads_, &uploads_, &gathers_}) window->clear();
  gathered_.clear();
}

// Uploads and gathers go as far as there is room for them.
void Schedule::fetch_ahead(const tier::Outlook& outlook) {
  if (outlook.disturbed) reads_.clear(), uploads_.clear();
  if (device_.get() != nullptr && !outlook.all_listed)
    uploads_.fill(UINT64_MAX, [&](size_t ahead) { return upload(outlook, ahead); });
  // The first turn in the next block will need all of it at once, and that is likely as large.
  reads_.fill(std::max(store_.read_ahead_bytes(), held_bytes_),
              [&](size_t ahead) { return read(outlook, ahead); });
  if (has_gathered_) gathers_.fill(UINT64_MAX, [this](size_t ahead) { return gather(ahead); });
}

Schedule::Known* Schedule::upcoming(size_t ahead) {
  const auto known = known_.find(*order_.upcoming(ahead));
  return known == known_.end() || known->second.only_overwritten ? nullptr : &known->second;
}

// What has its room on the device is the uploader's to read, so these reads run ahead of those.
std::optional<uint64_t> Schedule::read(const tier::Outlook& outlook, size_t ahead) {
  if (!order_.upcoming(ahead)) return read_for_step(ahead);
  Known* const known = upcoming(ahead);
  if (known == nullptr) return 0;
  if (!known->on_device.expired()) {
    if (outlook.all_listed) return 0;
    const tier::Region region = known->region();
    if (region.tensor && device_.get()->replicas.holds(region.key())) return 0;
  }
  const tier::Extent extent = known->extent();
  if (!extent.buffer) return 0;
  // It may be in the window twice, and the earlier use counts.
  const Tick due = now() + ahead + 1;
  if (known->next_use <= now() || known->next_use > due) known->next_use = due;
  store_.prefetch(extent, is_held_on_host(*known) ? now() : known->next_use);
  return extent.bytes;
}

std::optional<uint64_t> Schedule::read_for_step(size_t ahead) {
  const std::optional<size_t> uses_left = order_.uses_left();
  if (!uses_left || !order_.optimizer()) return std::nullopt;
  const auto reads = first_reads_.find(*order_.optimizer());
  if (reads == first_reads_.end() || ahead - *uses_left >= reads->second.size())
    return std::nullopt;
  const tier::Extent extent = reads->second[ahead - *uses_left].extent();
  if (!extent.buffer) return 0;
  store_.prefetch(extent, now() + *uses_left + 1);
  return extent.bytes;
}

// It takes free room for any upcoming use, and evicts only for those within the depth.
std::optional<uint64_t> Schedule::upload(const tier::Outlook& outlook, size_t ahead) {
  if (!order_.upcoming(ahead)) return std::nullopt;
  const Known* const known = upcoming(ahead);
  const tier::Region region = known == nullptr ? tier::Region{} : known->region();
  if (!region.tensor) return 0;
  tier::DeviceTier& device = *device_.get();
  const uint64_t depth_bytes = device_depth_ ? device_depth_->count() : outlook.budget_bytes / 4;
  const Tick due = now() + ahead + 1;
  auto [has_room, replica] =
      device.replicas.prefetch(region, now(), due, uploads_.bytes() < depth_bytes);
  if (!has_room) return std::nullopt;
  if (replica)
    device.uploader.enqueue(
        {std::move(replica), known->buffer.lock(), host_next_use(*region.tensor, due)});
  return region.bytes;
}

std::optional<uint64_t> Schedule::gather(size_t ahead) {
  const std::optional<UseOrder::Symbol> symbol = order_.upcoming(ahead);
  if (!symbol) return std::nullopt;
  Gathered gathered{static_cast<TensorId>(*symbol / kSymbolsPerTensor)};
  if (const Known* const known = upcoming(ahead);
      known != nullptr && known->gather.tensor != nullptr) {
    const auto& [tensor, elements, tier, bytes] = known->gather;
    gathered.copy = tensor->gather_ahead(elements, tier);
    if (!gathered.copy) return std::nullopt;
  }
  gathered_.push_back(std::move(gathered));
  return 0;
}

bool Schedule::drop_gathered() {
  const MutexLock lock(mutex_);
  gathers_.clear();
  const bool had_any = held_copy_bytes_ > 0;
  if (had_any) release_held();
  return !std::exchange(gathered_, {}).empty() || had_any;
}

bool Schedule::upload_soon(const tier::Region& region, const BufferPtr& values) {
  tier::DeviceTier* const device = device_.get();
  if (device == nullptr) return false;
  const Tick due = now() + 1;
  if (auto replica = device->replicas.prefetch(region, due - 1, due, /*may_evict=*/true).to_upload)
    device->uploader.enqueue({std::move(replica), values, host_next_use(*region.tensor, due)});
  return device->replicas.holds(region.key());
}

// If it will stay on the device, the host needs it no sooner than the optimizer's state.
Tick Schedule::host_next_use(const tier::Original& tensor, Tick due) const {
  return tensor.role == Role::kParameter && device_.get()->replicas.all_fit() ? due + cycle() : due;
}

void Schedule::end_phase(TensorId optimizer) {
  const MutexLock lock(mutex_);
  release_held();
  in_block_ = false;
  previous_optimizer_ = order_.optimizer();
  order_.end_phase(static_cast<uint64_t>(optimizer));
  cycle_ = order_.cycle();
  for (auto& [symbol, known] : known_) {
    known.next_use = order_.first_use(sequel_of(symbol));
    known.usual_own_uses = std::exchange(known.own_uses, 0);
    rank_on_host(known);
    if (const tier::Region region = known.region(); region.tensor)
      device_.get()->replicas.expect(region.key(), now(), known.next_use);
  }
}

void Schedule::begin_phase(std::span<const tier::Extent> first_reads) {
  const MutexLock lock(mutex_);
  if (first_reads_.size() > UseOrder::kMaxOptimizers) first_reads_.clear();
  if (previous_optimizer_ && !first_reads.empty()) {
    std::vector<Known>& reads = first_reads_[*previous_optimizer_] = {};
    for (const auto& [buffer, offset, bytes, access] : first_reads)
      reads.push_back({buffer, offset, bytes});
  }
  clear_windows();
  fetch_ahead(take_outlook({}, 0));
}

void Schedule::forget(TensorId tensor) {
  const MutexLock lock(mutex_);
  forget_between(symbol_of({tensor}), symbol_of({tensor}) + kSymbolsPerTensor);
  tiles_.erase(tensor);
  routed_.erase(tensor);
  for (Gathered& gathered : gathered_) {
    if (gathered.tensor == tensor) gathered.copy = nullptr;
  }
}

void Schedule::forget_between(UseOrder::Symbol begin, UseOrder::Symbol end) {
  for (auto at = known_.lower_bound(begin); at != known_.end() && at->first < end;)
    at = known_.erase(at);
}

void Schedule::update_depths() {
  const MutexLock lock(mutex_);
  const Thresholds thresholds = store_.thresholds();
  const uint64_t bytes = prefetch_bytes(thresholds, store_.usual_bytes());
  store_.set_read_ahead_bytes(
      thresholds.prefetch_depth
          ? bytes
          : static_cast<uint64_t>(static_cast<double>(bytes) * tuner_.factor()));
  device_depth_ = thresholds.device_prefetch_depth;
}

void Schedule::adapt_depth(double waited_seconds) {
  {
    const MutexLock lock(mutex_);
    tuner_.end_step(age_.seconds(), waited_seconds);
  }
  update_depths();
}

Tick Schedule::next_use(UseKey key) const {
  const MutexLock lock(mutex_);
  const auto known = known_.find(symbol_of(key));
  return known == known_.end() ? tier::kNever : known->second.next_use;
}

Tick Schedule::latest_next_use() const {
  const MutexLock lock(mutex_);
  return latest_next_use_;
}

Tick Schedule::first_use(TensorId tensor) const {
  const MutexLock lock(mutex_);
  return order_.first_use(symbol_of({tensor}));
}

}  // namespace spillway::engine
