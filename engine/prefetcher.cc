#include "engine/prefetcher.h"

namespace spillway::engine {
namespace {

// Bounds the work after each surprise when tensors are tiny.
constexpr size_t kMaxWindow = 512;

UseOrder::Symbol symbol_of(Subject subject) {
  return static_cast<uint64_t>(subject.tensor) * 2 + (subject.gradient ? 1 : 0);
}
TensorId tensor_of(UseOrder::Symbol symbol) { return static_cast<TensorId>(symbol / 2); }

}  // namespace

Prefetcher::Prefetcher(tier::TensorStore& store)
    : store_(store), depth_bytes_(store.settings().prefetch_bytes(store.thresholds())) {}

Tick Prefetcher::use(Subject subject, const std::shared_ptr<tier::Buffer>& buffer, Access access) {
  const MutexLock lock(mutex_);
  if (order_.use(symbol_of(subject)) && !window_.empty()) {
    window_bytes_ -= window_.front();
    window_.pop_front();
  } else {
    window_.clear();
    window_bytes_ = 0;
  }
  // A gradient's last use is its update, which is due when its weights are next needed.
  const Tick next_use = order_.next_use(symbol_of({subject.tensor}));
  Known& known = known_[symbol_of(subject)];
  known = {buffer, next_use, known.only_overwritten && access == Access::kOverwrite};
  store_.set_now(order_.now());
  store_.expect(tier::whole(buffer), next_use);
  read_ahead();
  return next_use;
}

void Prefetcher::read_ahead() {
  while (window_bytes_ < depth_bytes_ && window_.size() < kMaxWindow) {
    const auto symbol = order_.upcoming(window_.size());
    if (!symbol) return;
    const auto known = known_.find(*symbol);
    const bool wanted = known != known_.end() && !known->second.only_overwritten;
    const auto buffer = wanted ? known->second.buffer.lock() : nullptr;
    window_.push_back(buffer ? buffer->bytes() : 0);
    window_bytes_ += window_.back();
    if (!buffer) continue;
    // It may be in the window twice, and the earlier use counts.
    Tick& next_use = known->second.next_use;
    const Tick due = order_.now() + window_.size();
    if (next_use <= order_.now() || next_use > due) next_use = due;
    store_.prefetch(tier::whole(buffer), next_use);
  }
}

void Prefetcher::end_phase(TensorId optimizer) {
  const MutexLock lock(mutex_);
  order_.end_phase(static_cast<uint64_t>(optimizer));
  window_.clear();
  window_bytes_ = 0;
  for (auto& [symbol, known] : known_) {
    known.next_use = order_.first_use(symbol_of({tensor_of(symbol)}));
    if (const auto buffer = known.buffer.lock()) store_.expect(tier::whole(buffer), known.next_use);
  }
  read_ahead();
}

void Prefetcher::forget(TensorId tensor) {
  const MutexLock lock(mutex_);
  for (const bool gradient : {false, true}) known_.erase(symbol_of({tensor, gradient}));
}

void Prefetcher::set_depth(uint64_t bytes) {
  const MutexLock lock(mutex_);
  depth_bytes_ = bytes;
}

Tick Prefetcher::now() const {
  const MutexLock lock(mutex_);
  return order_.now();
}

Tick Prefetcher::cycle() const {
  const MutexLock lock(mutex_);
  return order_.cycle();
}

uint64_t Prefetcher::depth_bytes() const {
  const MutexLock lock(mutex_);
  return depth_bytes_;
}

Tick Prefetcher::next_use(Subject subject) const {
  const MutexLock lock(mutex_);
  const auto known = known_.find(symbol_of(subject));
  return known == known_.end() ? tier::kNever : known->second.next_use;
}

Tick Prefetcher::first_use(TensorId tensor) const {
  const MutexLock lock(mutex_);
  return order_.first_use(symbol_of({tensor}));
}

}  // namespace spillway::engine
