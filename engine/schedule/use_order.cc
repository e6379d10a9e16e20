#include "engine/schedule/use_order.h"

#include <algorithm>

namespace spillway::engine {
namespace {

// How many uses a pass may leave out, such as a dropped layer, and still be followed.
constexpr size_t kMaxSkip = 64;

}  // namespace

bool UseOrder::use(Symbol symbol) {
  ++now_;
  // Without steps the present phase would grow for ever. A loop is found again in one round.
  if (history_.size() - expected_ > std::max<size_t>(1 << 16, 256 * occurrences_.size())) {
    restart(symbols(0, expected_));
  }
  const bool predicted = cursor_ < history_.size() && history_[cursor_].symbol == symbol;
  const bool announced = predicted && upcoming(0).has_value();
  if (predicted) sure_ = true;
  matched_ = predicted ? cursor_ : search(symbol);
  if (matched_ != kNowhere) cursor_ = matched_ + 1;
  append(symbol);
  return announced;
}

size_t UseOrder::search(Symbol symbol) {
  sure_ = true;
  if (history_.size() > expected_) {
    const auto pair = last_pair_.find({history_.back().symbol, symbol});
    if (pair != last_pair_.end()) return pair->second;
  }
  sure_ = false;
  for (size_t at = cursor_; at < std::min(cursor_ + kMaxSkip, expected_); ++at) {
    if (history_[at].symbol == symbol) return at;
  }
  const auto seen = occurrences_.find(symbol);
  return seen == occurrences_.end() ? kNowhere : seen->second.last;
}

void UseOrder::append(Symbol symbol) {
  const size_t at = history_.size();
  const auto [seen, is_new] = occurrences_.try_emplace(symbol, Occurrences{at, at});
  if (!is_new) history_[std::exchange(seen->second.last, at)].next = at;
  if (at > 0) last_pair_[{history_.back().symbol, symbol}] = at;
  history_.push_back({symbol});
}

void UseOrder::end_phase(uint64_t optimizer) {
  std::vector<Symbol> seen = symbols(expected_, history_.size());
  if (optimizer_) {
    // A much longer phase had something else in it, such as evaluation. It has to come twice in a
    // row to be believed.
    Record& record = records_[*optimizer_];
    const size_t usual = record.symbols.size();
    record.doubted = usual > 0 && !record.doubted && seen.size() > usual + usual / 8;
    if (!record.doubted) record.symbols = seen;
  }
  if (records_.size() > kMaxOptimizers) records_.clear();
  optimizer_ = optimizer;
  const auto record = records_.find(optimizer);
  restart(record == records_.end() ? seen : record->second.symbols);
}

void UseOrder::restart(const std::vector<Symbol>& expected) {
  history_.clear();
  occurrences_.clear();
  last_pair_.clear();
  for (const Symbol symbol : expected) append(symbol);
  expected_ = history_.size();
  cursor_ = 0;
  matched_ = kNowhere;
  sure_ = true;
}

std::vector<UseOrder::Symbol> UseOrder::symbols(size_t begin, size_t end) const {
  std::vector<Symbol> result;
  result.reserve(end - begin);
  for (size_t at = begin; at < end; ++at) result.push_back(history_[at].symbol);
  return result;
}

std::optional<UseOrder::Symbol> UseOrder::upcoming(size_t ahead) const {
  const size_t end = cursor_ <= expected_ ? expected_ : history_.size();
  if (!sure_ || cursor_ + ahead >= end) return std::nullopt;
  return history_[cursor_ + ahead].symbol;
}

Tick UseOrder::next_use(Symbol then) const {
  // With nothing to go by, the present makes it overdue from now on: least recently used leaves.
  if (matched_ == kNowhere) return now_;
  const size_t next = history_[matched_].next;
  if (matched_ >= expected_ || next < expected_) return now_ + (next - matched_);
  return first_use(then) + (expected_ - 1 - matched_);
}

Tick UseOrder::first_use(Symbol symbol) const {
  const auto seen = occurrences_.find(symbol);
  return now_ + 1 + std::min(seen == occurrences_.end() ? kNowhere : seen->second.first, expected_);
}

Tick UseOrder::cycle() const {
  Tick total = 0;
  for (const auto& [optimizer, record] : records_) total += record.symbols.size();
  return std::max<Tick>(total, expected_) + 1;
}

}  // namespace spillway::engine
