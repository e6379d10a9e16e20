#include "engine/prefetcher.h"

#include "core/sizes.h"
#include "engine/device_tier.h"

namespace spillway::engine {
namespace {

// Bounds the work after each surprise when tensors are tiny.
constexpr size_t kMaxWindow = 512;

constexpr UseOrder::Symbol kGradientBit = kMaxChunksPerTensor;
constexpr UseOrder::Symbol kTileBit = 2 * kGradientBit;
constexpr UseOrder::Symbol kSymbolsPerTensor = 2 * kTileBit;

// That of a part is greater by the number of its first chunk.
UseOrder::Symbol symbol_of(Subject subject) {
  return static_cast<uint64_t>(subject.tensor) * kSymbolsPerTensor +
         (subject.gradient ? kGradientBit : 0);
}
// A gradient's last use is its update, which is due when its weights are next needed.
UseOrder::Symbol sequel_of(UseOrder::Symbol symbol) { return symbol & ~kGradientBit; }

// Assigning costs two atomic operations, and the target is nearly always the same.
template <typename T>
void follow(std::weak_ptr<T>& known, const std::shared_ptr<T>& used) {
  if (known.owner_before(used) || used.owner_before(known)) known = used;
}

}  // namespace

void Prefetcher::Window::pop() {
  if (sizes.empty()) return;
  bytes -= sizes.front();
  sizes.pop_front();
}

Region Prefetcher::Known::region() const {
  std::shared_ptr<Tensor> tensor = on_device.lock();
  const size_t width = tensor ? size_of(tensor->dtype) : 1;
  return {std::move(tensor), {offset_bytes / width, (offset_bytes + bytes) / width}};
}

Prefetcher::Prefetcher(tier::TensorStore& store) : store_(store) { update_depths(); }

void Prefetcher::attach(DeviceTier& device) {
  const MutexLock lock(mutex_);
  device_ = &device;
}

UseOrder::Symbol Prefetcher::symbol_for(Subject subject, const Use& use) {
  if (use.on_device && use.offset_bytes > 0) {
    auto& numbers = tiles_[subject.tensor];
    return symbol_of(subject) + kTileBit +
           numbers.try_emplace(use.offset_bytes, numbers.size()).first->second % kGradientBit;
  }
  const uint64_t chunk_bytes = store_.settings().chunk_bytes;
  const UseOrder::Symbol symbol = symbol_of(subject) + use.offset_bytes / chunk_bytes;
  if (use.buffer && use.buffer->bytes() > chunk_bytes) {
    // Parts that it covers would give its chunks other ranks.
    const bool to_end = use.bytes >= use.buffer->bytes() - use.offset_bytes;
    forget_between(symbol + 1,
                   symbol_of(subject) +
                       (to_end ? kGradientBit : (use.offset_bytes + use.bytes) / chunk_bytes));
  }
  return symbol;
}

Tick Prefetcher::use(Subject subject, const Use& use) {
  const MutexLock lock(mutex_);
  const UseOrder::Symbol symbol = symbol_for(subject, use);
  if (order_.use(symbol)) {
    reads_.pop();
    uploads_.pop();
  } else {
    reads_ = uploads_ = {};
  }
  const Tick next_use = latest_next_use_ = order_.next_use(sequel_of(symbol));
  Known& known = known_[symbol];
  known.next_use = next_use;
  store_.set_now(order_.now());
  if (use.buffer) describe(known, use);
  const Outlook outlook = take_outlook(use, next_use);
  if (use.buffer && !(use.on_device && outlook.all_fit)) tell_host(known, use);
  fetch_ahead(outlook);
  return next_use;
}

Tick Prefetcher::describe_last_use(Subject subject, const Use& use) {
  const MutexLock lock(mutex_);
  const auto known = known_.find(symbol_of(subject));
  if (known == known_.end()) return tier::kNever;
  describe(known->second, use);
  tell_host(known->second, use);
  return known->second.next_use;
}

void Prefetcher::describe(Known& known, const Use& use) {
  follow(known.buffer, use.buffer);
  known.offset_bytes = use.offset_bytes;
  known.bytes = std::min(use.bytes, use.buffer->bytes() - use.offset_bytes);
  follow(known.on_device, use.on_device);
  known.only_overwritten &= use.access == Access::kOverwrite;
}

void Prefetcher::tell_host(const Known& known, const Use& use) {
  use.sweep_follows ? store_.expect(known.extent(), order_.now()) : tell_host(known);
}

// While everything stays on the device, its uses there mean nothing to the host.
void Prefetcher::tell_host(const Known& known) {
  if (!known.on_device.expired() && device_->replicas.all_fit()) return;
  if (const tier::Extent extent = known.extent(); extent.buffer)
    store_.expect(extent, known.next_use);
}

Outlook Prefetcher::take_outlook(const Use& use, Tick next_use) {
  if (device_ == nullptr) return {};
  std::optional<Region::Key> key;
  if (const Tensor* const tensor = use.on_device.get()) {
    const size_t width = size_of(tensor->dtype);
    key = {tensor->id, use.offset_bytes / width, (use.offset_bytes + use.bytes) / width};
  }
  return device_->replicas.take_outlook(key, order_.now(), next_use);
}

void Prefetcher::fetch_ahead(const Outlook& outlook) {
  if (outlook.disturbed) reads_ = uploads_ = {};
  if (device_ != nullptr && !outlook.all_listed) upload_ahead(outlook);
  read_ahead(outlook);
}

Prefetcher::Known* Prefetcher::worth_fetching(UseOrder::Symbol symbol) {
  const auto known = known_.find(symbol);
  return known == known_.end() || known->second.only_overwritten ? nullptr : &known->second;
}

void Prefetcher::upload_ahead(const Outlook& outlook) {
  Replicas& replicas = device_->replicas;
  const uint64_t depth = device_depth_ ? device_depth_->count() : outlook.budget_bytes / 4;
  while (uploads_.sizes.size() < kMaxWindow) {
    const auto symbol = order_.upcoming(uploads_.sizes.size());
    if (!symbol) return;
    const Known* const known = worth_fetching(*symbol);
    const Region region = known == nullptr ? Region{} : known->region();
    if (region.tensor) {
      const Tick due = order_.now() + uploads_.sizes.size() + 1;
      auto [has_room, replica] =
          replicas.prefetch(region, order_.now(), due, uploads_.bytes < depth);
      if (!has_room) return;
      if (replica) device_->uploader.enqueue(std::move(replica), known->buffer.lock());
    }
    uploads_.push(region.tensor ? region.bytes() : 0);
  }
}

// What has its room on the device is the uploader's to read, so this leg runs ahead of that one.
void Prefetcher::read_ahead(const Outlook& outlook) {
  while (reads_.bytes < depth_bytes_ && reads_.sizes.size() < kMaxWindow) {
    const auto symbol = order_.upcoming(reads_.sizes.size());
    if (!symbol) return read_ahead_for_step();
    Known* known = worth_fetching(*symbol);
    if (known != nullptr && outlook.all_listed && !known->on_device.expired()) known = nullptr;
    const Region region = known == nullptr ? Region{} : known->region();
    if (region.tensor && device_->replicas.holds(region.key())) known = nullptr;
    const tier::Extent extent = known == nullptr ? tier::Extent{} : known->extent();
    reads_.push(extent.buffer ? extent.bytes : 0);
    if (!extent.buffer) continue;
    // It may be in the window twice, and the earlier use counts.
    const Tick due = order_.now() + reads_.sizes.size();
    if (known->next_use <= order_.now() || known->next_use > due) known->next_use = due;
    store_.prefetch(extent, known->next_use);
  }
}

void Prefetcher::read_ahead_for_step() {
  if (!order_.ends_after(reads_.sizes.size()) || !order_.optimizer()) return;
  const auto found = first_reads_.find(*order_.optimizer());
  if (found == first_reads_.end()) return;
  const std::vector<Known>& reads = found->second;
  for (; reads_.bytes < depth_bytes_ && reads_.of_step < reads.size(); ++reads_.of_step) {
    const tier::Extent extent = reads[reads_.of_step].extent();
    if (!extent.buffer) continue;
    reads_.bytes += extent.bytes;
    store_.prefetch(extent, order_.now() + reads_.sizes.size() + 1);
  }
}

void Prefetcher::end_phase(TensorId optimizer) {
  const MutexLock lock(mutex_);
  previous_optimizer_ = order_.optimizer();
  order_.end_phase(static_cast<uint64_t>(optimizer));
  for (auto& [symbol, known] : known_) {
    known.next_use = order_.first_use(sequel_of(symbol));
    tell_host(known);
    if (const Region region = known.region(); region.tensor) {
      device_->replicas.expect(region.key(), order_.now(), known.next_use);
    }
  }
}

void Prefetcher::begin_phase(std::span<const tier::Extent> first_reads) {
  const MutexLock lock(mutex_);
  if (first_reads_.size() > UseOrder::kMaxOptimizers) first_reads_.clear();
  if (previous_optimizer_ && !first_reads.empty()) {
    std::vector<Known>& reads = first_reads_[*previous_optimizer_] = {};
    for (const auto& [buffer, offset, bytes, access] : first_reads)
      reads.push_back({buffer, offset, bytes});
  }
  reads_ = uploads_ = {};
  fetch_ahead(take_outlook({}, 0));
}

void Prefetcher::forget(TensorId tensor) {
  const MutexLock lock(mutex_);
  forget_between(symbol_of({tensor}), symbol_of({tensor}) + kSymbolsPerTensor);
  tiles_.erase(tensor);
}

void Prefetcher::forget_between(UseOrder::Symbol begin, UseOrder::Symbol end) {
  for (auto at = known_.lower_bound(begin); at != known_.end() && at->first < end;)
    at = known_.erase(at);
}

void Prefetcher::update_depths() {
  const MutexLock lock(mutex_);
  const Thresholds thresholds = store_.thresholds();
  const uint64_t bytes = prefetch_bytes(thresholds, store_.usual_bytes());
  depth_bytes_ = thresholds.prefetch_depth
                     ? bytes
                     : static_cast<uint64_t>(static_cast<double>(bytes) * tuner_.factor());
  device_depth_ = thresholds.device_prefetch_depth;
}

void Prefetcher::adapt_depth(double waited_seconds) {
  {
    const MutexLock lock(mutex_);
    tuner_.end_step(age_.seconds(), waited_seconds);
  }
  update_depths();
}

Tick Prefetcher::now() const {
  const MutexLock lock(mutex_);
  return order_.now();
}

Tick Prefetcher::cycle() const {
  const MutexLock lock(mutex_);
  return order_.cycle();
}

Tick Prefetcher::next_step() const {
  const MutexLock lock(mutex_);
  return order_.now() + order_.cycle();
}

uint64_t Prefetcher::depth_bytes() const { return depth_bytes_; }

Tick Prefetcher::next_use(Subject subject) const {
  const MutexLock lock(mutex_);
  const auto known = known_.find(symbol_of(subject));
  return known == known_.end() ? tier::kNever : known->second.next_use;
}

Tick Prefetcher::next_use(const Region& tile) const {
  const MutexLock lock(mutex_);
  UseOrder::Symbol symbol = symbol_of(tile.tensor->subject);
  if (tile.offset_bytes() > 0) {
    const auto numbers = tiles_.find(tile.tensor->id);
    if (numbers == tiles_.end() || !numbers->second.contains(tile.offset_bytes()))
      return tier::kNever;
    symbol += kTileBit + numbers->second.at(tile.offset_bytes()) % kGradientBit;
  }
  const auto known = known_.find(symbol);
  return known == known_.end() ? tier::kNever : known->second.next_use;
}

Tick Prefetcher::latest_next_use() const {
  const MutexLock lock(mutex_);
  return latest_next_use_;
}

Tick Prefetcher::first_use(TensorId tensor) const {
  const MutexLock lock(mutex_);
  return order_.first_use(symbol_of({tensor}));
}

}  // namespace spillway::engine
