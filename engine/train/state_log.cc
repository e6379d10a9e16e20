#include "engine/train/state_log.h"

#include <algorithm>

#include "core/status.h"
#include "core/telemetry/trace.h"

namespace spillway::engine {
namespace {

using enum UpdateTarget::Place;

// A fold by someone else costs about as much as a log saves in this many steps.
constexpr uint64_t kStepsThatPayForAFold = 4;

UpdateTarget base_of(UpdateTarget target) {
  target.operands[kWeights].buffer = nullptr;
  target.operands[kGradient].buffer = nullptr;
  return target;
}

}  // namespace

StateLog::StateLog(tier::TensorStore& store, const UpdateTarget& target, Stripes stripes,
                   LogCounters& counters)
    : range{target.operands[kWeights].offset_elements,
            target.operands[kWeights].offset_elements + target.elements},
      store_(store),
      counters_(counters),
      piece_elements_(piece_elements(store, target)),
      stripes_(stripes),
      weights_(target.operands[kWeights].buffer),
      target_(base_of(target)),
      pieces_(divide_up(target.elements, piece_elements_)) {}

StateLog::~StateLog() {
  const MutexLock lock(mutex_);
  for (size_t piece = 0; piece < pieces_.size(); ++piece) set_entries(piece, {});
}

uint64_t StateLog::piece_elements(const tier::TensorStore& store, const UpdateTarget& target) {
  return tier::segment_at(store, target.operands, 0, UINT64_MAX).end;
}

bool StateLog::serves(const UpdateTarget& target) const {
  const MutexLock lock(mutex_);
  if (retired_) return true;
  return target.gradient_dtype == target_.gradient_dtype &&
         target.operands[kWeights].buffer == weights_.lock() &&
         target.operands[kWeights].offset_elements == range.begin &&
         std::ranges::all_of(UpdateTarget::kBase, [&](size_t place) ABSL_NO_THREAD_SAFETY_ANALYSIS {
           return target.operands[place].buffer == target_.operands[place].buffer;
         });
}

std::vector<BufferPtr> StateLog::buffers() const {
  const MutexLock lock(mutex_);
  std::vector<BufferPtr> all;
  for (const Operand& operand : std::span(target_.operands).subspan(kBaseWeights)) {
    if (operand.buffer) all.push_back(operand.buffer);
  }
  return all;
}

size_t StateLog::most_entries() const {
  size_t most = 0;
  for (const PieceLog& piece : pieces_)
    most = std::max(most, piece.entries.size() + (piece.busy ? 1 : 0));
  return most;
}

void StateLog::resize(int length, std::span<const BufferPtr> buffers) {
  Operands freed;
  const MutexLock lock(mutex_);
  if (retired_) return;
  length_ = length;
  const size_t entries = std::max<size_t>(length - 1, most_entries());
  for (size_t i = 0; kBaseWeights + i < freed.size(); ++i) {
    Operand& operand = target_.operands[kBaseWeights + i];
    if (entries == 0 || i > entries) {
      std::swap(operand, freed[i]);
    } else if (i < buffers.size()) {
      operand = {buffers[i], size_of(i == 0 ? target_.weight_dtype : target_.gradient_dtype)};
    }
  }
}

bool StateLog::retire() {
  Operands freed;
  const MutexLock lock(mutex_);
  length_ = 1;
  if (most_entries() > 0) return false;
  freed.swap(target_.operands);
  return retired_ = true;
}

bool StateLog::retired() const {
  const MutexLock lock(mutex_);
  return retired_;
}

int StateLog::length() const {
  const MutexLock lock(mutex_);
  return length_;
}

Segment StateLog::segment_of(size_t piece) const {
  return {piece * piece_elements_, std::min(range.size(), (piece + 1) * piece_elements_)};
}

void StateLog::set_entries(size_t piece, LogEntries entries) {
  const auto bytes_of = [&](const LogEntries& some) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const uint64_t each =
        size_of(target_.weight_dtype) + some.size() * size_of(target_.gradient_dtype);
    return some.empty() ? 0 : each * segment_of(piece).size();
  };
  counters_.bytes += bytes_of(entries) - bytes_of(pieces_[piece].entries);
  pieces_[piece].entries = std::move(entries);
}

// State that has changed since it was last written has to be written anyway, or else stays in
// memory. Either way a fold costs nothing.
bool StateLog::should_append(uint64_t step, int length, size_t piece) const {
  const Segment segment = segment_of(piece);
  const uint64_t stripe = stripes_.first + segment.begin / stripes_.elements;
  if (std::ssize(pieces_[piece].entries) + 1 >= length || (step + stripe) % length == 0 ||
      step < pieces_[piece].rests_until) {
    return false;
  }
  return std::ranges::any_of(UpdateTarget::kBase, [&](size_t place) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const Operand& operand = target_.operands[place];
    return operand.buffer && operand.group_elements == 1 &&
           store_.any_on_disk(extent_of(operand, segment));
  });
}

void StateLog::add_entries(Replay& pass, size_t piece) const {
  Operands& operands = pass.target.operands;
  pass.entries = pieces_[piece].entries;
  if (pass.entries.empty()) return;
  std::copy_n(&target_.operands[kBaseWeights], 1 + pass.entries.size(), &operands[kBaseWeights]);
  operands[kWeights].access = Access::kOverwrite;
}

bool StateLog::add_log(Replay& pass, size_t piece, bool has_patch) const {
  Operands& operands = pass.target.operands;
  const bool appends = should_append(pass.current->step, std::min(length_, pass.log_length), piece);
  if (appends && has_patch) {
    pass.entries = pieces_[piece].entries;
    for (const size_t place : UpdateTarget::kBase) operands[place].buffer = nullptr;
  } else {
    add_entries(pass, piece);
  }
  if (!appends) return false;
  for (const size_t place : UpdateTarget::kBase) operands[place].access = Access::kRead;
  const auto add = [&](size_t place) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    operands[place] = target_.operands[place];
    operands[place].access = Access::kOverwrite;
    return true;
  };
  pass.copies_weights = pass.entries.empty() && add(kBaseWeights);
  pass.copies_gradient = add(kEntries + pass.entries.size());
  return true;
}

bool StateLog::enters_from_disk(const Operand& gradient) const {
  return !gradient.buffer->packed() &&
         gradient.bytes_of(piece_elements_) % store_.settings().chunk_bytes == 0;
}

Operands StateLog::operands_for(const Replay& update, Segment segment, bool has_patch) const {
  Replay pass = update;
  Operand& gradient = pass.target.operands[kGradient];
  const MutexLock lock(mutex_);
  if (add_log(pass, segment.begin / piece_elements_, has_patch) && has_patch &&
      enters_from_disk(gradient)) {
    gradient.buffer = nullptr;
  }
  return std::move(pass.target.operands);
}

void StateLog::drop_old_weights(const Operand& weights, const InputsPtr& update,
                                const std::vector<bool>& patched) {
  const MutexLock lock(mutex_);
  for (size_t index = 0; index < pieces_.size(); ++index) {
    PieceLog& piece = pieces_[index];
    if (piece.busy || piece.last == update || piece.entries.empty()) continue;
    if (index < patched.size() && patched[index]) continue;
    piece.lost_weights = weights.buffer;
    store_.discard(extent_of(weights, segment_of(index)), tier::Discard::kSpilledOnly);
  }
}

uint64_t StateLog::folds() const {
  const MutexLock lock(mutex_);
  return folds_;
}

std::optional<Replay> StateLog::preview_of(const Preview& preview, size_t piece) const {
  const PieceLog& own = pieces_[piece];
  if (preview.folds != folds_ || own.busy || own.last != preview.previous ||
      preview.gradient_bytes != size_of(target_.gradient_dtype) ||
      !should_append(preview.previous->step + 1, length_, piece)) {
    return std::nullopt;
  }
  Replay pass{target_};
  Operands& operands = pass.target.operands;
  std::fill(operands.begin() + kBaseWeights, operands.end(), Operand{});
  add_entries(pass, piece);
  for (Operand& operand : operands) operand.access = Access::kRead;
  Operand& gradient = operands[kGradient] = {preview.gradient.lock(), preview.gradient_bytes};
  if (!gradient.buffer) return std::nullopt;
  if (!enters_from_disk(gradient)) gradient.next_use = preview.weights_due;
  if (!pass.entries.empty()) return pass;
  operands[kWeights].buffer = weights_.lock();
  operands[kWeights].next_use = preview.weights_due;
  return operands[kWeights].buffer ? std::optional(std::move(pass)) : std::nullopt;
}

std::optional<uint64_t> StateLog::prefetch_preview(const Preview& preview, size_t piece) const {
  std::optional<Replay> pass;
  {
    const MutexLock lock(mutex_);
    pass = preview_of(preview, piece);
  }
  if (!pass) return std::nullopt;
  const Operands& operands = pass->target.operands;
  return std::max(tier::prefetch_segment(store_, operands, segment_of(piece), store_.now() + 1),
                  tier::bytes_of(operands, segment_of(piece)) / 16);
}

bool StateLog::preview(const Preview& preview, size_t piece, Tick next_step, Replay::Look look) {
  std::optional<Replay> pass;
  {
    const MutexLock lock(mutex_);
    pass = preview_of(preview, piece);
    if (!pass) return false;
    pieces_[piece].busy = true;
  }
  pass->look = &look;
  for (const size_t place : UpdateTarget::kBase) pass->target.operands[place].next_use = next_step;
  Stalls unseen;
  const absl::Status status = tier::visit_segment(store_, pass->target.operands, segment_of(piece),
                                                  unseen, std::bind_front(&Replay::run, &*pass));
  pass.reset();
  const MutexLock lock(mutex_);
  pieces_[piece].busy = false;
  piece_free_.notify_all();
  return status.ok();
}

Replay StateLog::fold_of(size_t piece) const {
  Replay pass{target_};
  Operands& operands = pass.target.operands;
  std::fill(operands.begin() + kBaseWeights, operands.end(), Operand{});
  operands[kWeights].buffer = pieces_[piece].lost_weights;
  for (const size_t place : UpdateTarget::kBase) operands[place].access = Access::kWrite;
  add_entries(pass, piece);
  return pass;
}

StateLog::Turn::Turn(StateLog& log, Replay& pass, Segment segment)
    : log_(log), pass_(pass), segment_(segment), piece_(segment.begin / log.piece_elements_) {
  const MutexLock lock(log.mutex_);
  PieceLog& piece = log.pieces_[piece_];
  while (piece.busy) log.piece_free_.wait(log.mutex_);
  piece.busy = true;
  if (!pass.current) {
    pass = log.fold_of(piece_);
    return;
  }
  appends_ = log.add_log(pass, piece_, !pass.patch.empty());
  if (!appends_) pass.patch = {};
  Operands& operands = pass.target.operands;
  if (!pass.entries.empty()) piece.lost_weights = operands[kWeights].buffer;
  // What is on the drive already is not written again.
  const auto share = [&](bool& copies, size_t from, size_t to) {
    if (!copies || !log.store_.share_backing(extent_of(operands[from], segment),
                                             extent_of(operands[to], segment))) {
      return;
    }
    copies = false;
    operands[to].buffer = nullptr;
  };
  share(pass.copies_weights, kWeights, kBaseWeights);
  share(pass.copies_gradient, kGradient, kEntries + pass.entries.size());
  if (!pass.patch.empty() && !pass.copies_gradient) operands[kGradient].buffer = nullptr;
}

void StateLog::Turn::commit() {
  LogEntries entries;
  if (appends_) {
    entries = pass_.entries;
    entries.push_back(pass_.current);
    log_.counters_.logged_elements += segment_.size();
    if (!pass_.patch.empty()) log_.counters_.patched_elements += segment_.size();
  } else {
    for (const Operand& operand : std::span(pass_.target.operands).subspan(kBaseWeights)) {
      if (operand.buffer) log_.store_.discard(extent_of(operand, segment_));
    }
  }
  log_.counters_.replayed_elements += pass_.entries.size() * segment_.size();
  const MutexLock lock(log_.mutex_);
  log_.set_entries(piece_, std::move(entries));
  PieceLog& piece = log_.pieces_[piece_];
  piece.lost_weights = nullptr;
  if (pass_.current) piece.last = pass_.current;
}

StateLog::Turn::~Turn() {
  const MutexLock lock(log_.mutex_);
  log_.pieces_[piece_].busy = false;
  log_.piece_free_.notify_all();
}

// Returns the bytes that the fold of that piece uses.
uint64_t StateLog::prefetch_piece(size_t piece) const {
  Operands operands;
  {
    const MutexLock lock(mutex_);
    if (pieces_[piece].entries.empty()) return 0;
    operands = fold_of(piece).target.operands;
  }
  tier::prefetch_segment(store_, operands, segment_of(piece), store_.now());
  return tier::bytes_of(operands, segment_of(piece));
}

void StateLog::prefetch_fold(uint64_t depth_bytes) const {
  for (size_t piece = 0; depth_bytes > 0 && piece * piece_elements_ < range.size(); ++piece)
    depth_bytes = minus_or_zero(depth_bytes, prefetch_piece(piece));
}

absl::Status StateLog::fold(Segment elements, Tick next_use, Stalls& stalls) {
  const size_t end =
      divide_up(std::min(range.size(), minus_or_zero(elements.end, range.begin)), piece_elements_);
  {
    const MutexLock lock(mutex_);
    ++folds_;
  }
  ReadAhead window;
  for (size_t index = minus_or_zero(elements.begin, range.begin) / piece_elements_; index < end;
       ++index, window.pop()) {
    {
      const MutexLock lock(mutex_);
      PieceLog& piece = pieces_[index];
      const uint64_t step = piece.last ? piece.last->step : 0;
      const uint64_t last = std::exchange(piece.folded_at, step);
      if (last > 0 && last < step && step - last <= kStepsThatPayForAFold)
        piece.rests_until = step + 2 * kStepsThatPayForAFold;
      if (piece.entries.empty() && !piece.busy) continue;
    }
    window.fill(store_.read_ahead_bytes(), [&](size_t ahead) {
      return index + ahead < end ? std::optional(prefetch_piece(index + ahead)) : std::nullopt;
    });
    Replay pass;
    Turn turn(*this, pass, segment_of(index));
    if (pass.entries.empty()) continue;
    for (Operand& operand : std::span(pass.target.operands).first(kBaseWeights))
      operand.next_use = next_use;
    const TraceSpan span("fold", "a log", store_.trace().get());
    SPILLWAY_RETURN_IF_ERROR(tier::visit_segment(store_, pass.target.operands, segment_of(index),
                                                 stalls, std::bind_front(&Replay::run, &pass)));
    turn.commit();
  }
  return absl::OkStatus();
}

std::shared_ptr<StateLog> StateLog::prepare_copy() const {
  static LogCounters uncounted;
  UpdateTarget copied;
  {
    const MutexLock lock(mutex_);
    copied = target_;
  }
  for (Operand& operand : copied.operands) {
    if (!operand.buffer) continue;
    const tier::Extent place = store_.prepare_copy(extent_of(operand, {0, range.size()}));
    operand.buffer = place.buffer;
    operand.offset_elements = place.offset_bytes / operand.element_bytes;
  }
  return std::shared_ptr<StateLog>(new StateLog(*this, std::move(copied), uncounted));
}

StateLog::StateLog(const StateLog& original, UpdateTarget copied, LogCounters& counters)
    : range(original.range),
      store_(original.store_),
      counters_(counters),
      piece_elements_(original.piece_elements_),
      target_(std::move(copied)),
      pieces_(divide_up(range.size(), piece_elements_)) {}

void StateLog::start_copy(StateLog& copy) const {
  Operands arrays;
  {
    const MutexLock lock(copy.mutex_);
    arrays = copy.target_.operands;
  }
  std::vector<PieceLog> pieces;
  {
    const MutexLock lock(mutex_);
    while (std::ranges::any_of(pieces_, &PieceLog::busy)) piece_free_.wait(mutex_);
    pieces = pieces_;
    for (const Operand& operand : arrays) {
      if (operand.buffer) store_.start_copy(operand.buffer);
    }
  }
  const MutexLock lock(copy.mutex_);
  for (size_t piece = 0; piece < pieces.size(); ++piece)
    copy.set_entries(piece, std::move(pieces[piece].entries));
}

Operand StateLog::base(size_t place) const {
  const MutexLock lock(mutex_);
  return target_.operands[place];
}

std::vector<LogPtr> logs_of(const Tensor& weights, Segment elements) {
  std::vector<LogPtr> found;
  for (const Tensor::Log& each : weights.logs) {
    LogPtr log = each.known.lock();
    if (log && log->range.begin < elements.end && elements.begin < log->range.end)
      found.push_back(std::move(log));
  }
  return found;
}

absl::Status fold_logs(const Tensor& weights, Segment elements, Tick next_use, Stalls& stalls) {
  for (const LogPtr& log : logs_of(weights, elements))
    SPILLWAY_RETURN_IF_ERROR(annotate(log->fold(elements, next_use, stalls), weights.name()));
  return absl::OkStatus();
}

}  // namespace spillway::engine
