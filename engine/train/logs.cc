#include "engine/train/logs.h"

#include <algorithm>
#include <numeric>

#include "core/status.h"

namespace spillway::engine {
namespace {

// A state whose arrays change from step to step gains nothing, so it waits this long for a new log.
constexpr uint64_t kStepsAfterAChange = 4;
// Small states share chunks, and so fold in stripes of this many chunks.
constexpr uint64_t kPackedStripePieces = 8;

LogLoad load_of(const UpdateTarget& target, double spilled_share) {
  const auto bytes_at = [&](size_t place) {
    const Operand& operand = target.operands[place];
    return operand.buffer ? static_cast<double>(operand.bytes_of(target.elements)) : 0;
  };
  LogLoad load{bytes_at(UpdateTarget::kWeights), bytes_at(UpdateTarget::kGradient), 0,
               spilled_share};
  for (const size_t place : UpdateTarget::kBase) load.state_bytes += bytes_at(place);
  return load;
}

// The size of the buffer at that place among StateLog::buffers.
uint64_t buffer_bytes(const UpdateTarget& target, size_t index) {
  return target.elements * size_of(index == 0 ? target.weight_dtype : target.gradient_dtype);
}

size_t buffers_for(int length) { return length > 1 ? length : 0; }

// Updates may go on meanwhile, and no piece gets a new entry once `retire` has been called.
absl::Status end_log(StateLog& log, Stalls& stalls) {
  while (!log.retire()) SPILLWAY_RETURN_IF_ERROR(log.fold(log.range, tier::kNever, stalls));
  return absl::OkStatus();
}

}  // namespace

struct Logs::Wish {
  const Candidate* candidate;
  LogLoad load;
  int length;
  std::vector<BufferPtr> buffers;  // those that its log has
};

absl::Status Logs::end_conflicts(const Candidate& candidate) {
  const auto& [weights, state, target, options] = candidate;
  const uint64_t first = target.operands[UpdateTarget::kWeights].offset_elements;
  Stalls stall;
  if (state->log && !state->log->serves(target)) {
    SPILLWAY_RETURN_IF_ERROR(copies_.await_updates(state->updates, state->label->get()));
    SPILLWAY_RETURN_IF_ERROR(annotate(end_log(*state->log, stall), weights->name()));
    state->log = nullptr;
    state->next_log_step = state->steps + kStepsAfterAChange;
  }
  if (state->log && state->log->retired()) state->log = nullptr;
  const MutexLock lock(weights->mutex);
  std::erase_if(weights->logs, [](const Tensor::Log& each) {
    const LogPtr log = each.known.lock();
    return !log || log->retired();
  });
  for (const LogPtr& log : logs_of(*weights, {first, first + target.elements})) {
    if (log == state->log) continue;
    SPILLWAY_RETURN_IF_ERROR(copies_.await_updates(*weights));
    SPILLWAY_RETURN_IF_ERROR(annotate(end_log(*log, stall), weights->name()));
    // Two optimizers that take turns at these weights would fold each other's logs at every step.
    ++weights->log_conflicts;
  }
  copies_.charge_state(weights->name(), stall);
  return absl::OkStatus();
}

bool Logs::in_play() const {
  const tier::Census census = store_.census();
  const MutexLock lock(mutex_);
  return !all_.empty() || census.ledger.slots_needed(census.frames, census.thresholds) > 0;
}

void Logs::follow_rates(const tier::DriveRates& drive) {
  const auto follow = [](double& settled, double measured) {
    constexpr double kNoticeable = 1.25;
    if (measured > settled * kNoticeable || measured * kNoticeable < settled) settled = measured;
  };
  follow(drive_.read_bytes_per_second, drive.read_bytes_per_second);
  follow(drive_.written_bytes_per_second, drive.written_bytes_per_second);
  const uint64_t elements = passed_elements_.exchange(0);
  const double seconds = pass_seconds_.exchange(0);
  if (elements > 0)
    follow(element_seconds_, seconds / static_cast<double>(elements) / store_.settings().threads);
}

std::vector<Logs::Wish> Logs::wishes_of(std::span<const Candidate> candidates) {
  const auto [ledger, frames, thresholds, drive] = store_.census();
  follow_rates(drive);
  const bool spills = ledger.slots_needed(frames, thresholds) > 0 &&
                      thresholds.lowest_tier.optimizer_state == Tier::kDisk;
  const uint64_t hot = ledger.most_of(Role::kParameter) + ledger.most_of(Role::kGradient);
  const double spilled_share = static_cast<double>(minus_or_zero(hot, frames)) /
                               static_cast<double>(std::max<uint64_t>(hot, 1));
  const std::optional<int> given = store_.settings().config.log_length;

  std::vector<Wish> wishes;
  for (const Candidate& candidate : candidates) {
    const auto& [weights, state, target, options] = candidate;
    Wish wish{&candidate, load_of(target, spilled_share), 1};
    if (state->log) wish.buffers = state->log->buffers();
    const bool tiny = target.elements * size_of(target.weight_dtype) <
                      std::max<uint64_t>(1, thresholds.min_spill_size.count());
    if (spills && !tiny && wish.load.state_bytes > 0 && weights->log_conflicts < 2 &&
        state->steps >= state->next_log_step) {
      const int longest = std::min<int>(
          limit_, longest_log_for(*target.rule, options, target.weight_dtype, target.gradient_dtype,
                                  target.operands[UpdateTarget::kWeights].offset_elements > 0));
      const double pass_seconds = element_seconds_ * static_cast<double>(target.elements);
      wish.length =
          given ? std::min(*given, longest) : wish.load.best_length(longest, drive_, pass_seconds);
    }
    if (wish.length > 1 || state->log) wishes.push_back(std::move(wish));
  }
  return wishes;
}

// Unless its length was asked for, a log leaves the drive room for two checkpoints, which is what
// saving over one takes.
bool Logs::reserve(std::span<const Wish> wishes, int longest, uint64_t more_chunks) const {
  const Settings& settings = store_.settings();
  std::array<tier::Tally, kMaxLogLength> tallies;
  std::array<uint64_t, kMaxLogLength> chunks{};
  double checkpoint_bytes = 0;
  for (const auto& [candidate, load, length, buffers] : wishes) {
    checkpoint_bytes += load.weight_bytes + load.state_bytes;
    for (size_t i = buffers.size(); i < buffers_for(std::min(length, longest)); ++i)
      chunks[i] = tallies[i].add(buffer_bytes(candidate->target, i), 1, settings.chunk_bytes);
  }
  const uint64_t total = std::reduce(chunks.begin(), chunks.end(), more_chunks);
  return total == 0 ||
         store_.reserve_spare(
             total, settings.config.log_length ? 0 : 2 * static_cast<uint64_t>(checkpoint_bytes));
}

// It serves all optimizers, so it is made smaller only for the sake of the host budget.
uint64_t Logs::reserve_patches(std::span<const Wish> wishes, int longest) {
  const Settings& settings = store_.settings();
  if (longest == 1 || settings.config.update_ahead == false) return 0;
  uint64_t weight_bytes = 0;
  for (const Wish& wish : wishes)
    weight_bytes += wish.length > 1 ? static_cast<uint64_t>(wish.load.weight_bytes) : 0;
  const auto chunks_for = [&](uint64_t bytes) {
    return PatchStore::chunks_for(bytes, store_.usual_bytes(), settings.chunk_bytes);
  };
  if (patches_ && patches_->chunks() > chunks_for(UINT64_MAX)) patches_ = nullptr;
  const uint64_t chunks = chunks_for(weight_bytes);
  const bool grows = !patches_ || patches_->chunks() * 2 < chunks;
  return grows && reserve(wishes, longest, chunks) ? chunks : 0;
}

LogPtr Logs::make_log(const Candidate& candidate) {
  const UpdateTarget& target = candidate.target;
  const uint64_t piece = StateLog::piece_elements(store_, target);
  const uint64_t chunk_bytes = store_.settings().chunk_bytes;
  // A chunk of the base that serves several pieces is written less often if they fold together.
  StateLog::Stripes stripes{next_stripe_, piece};
  bool packed = false;
  for (const Operand& operand : target.operands) {
    if (!operand.buffer) continue;
    packed |= operand.group_elements == 1 && operand.buffer->packed();
    stripes.elements =
        std::max(stripes.elements, chunk_bytes / operand.element_bytes * operand.group_elements);
  }
  if (packed) {
    stripes.first = packed_elements_ / (kPackedStripePieces * piece);
    packed_elements_ += target.elements;
  } else {
    next_stripe_ += divide_up(target.elements, stripes.elements);
  }
  LogPtr log = std::make_shared<StateLog>(store_, target, stripes, counters_);
  all_.push_back(log);
  return log;
}

void Logs::resize(std::span<const Candidate> candidates, bool rehearsal) {
  std::vector<const Candidate*> made;
  {
    const MutexLock lock(mutex_);
    std::erase_if(all_, [](const auto& each) {
      const LogPtr log = each.lock();
      return !log || log->retired();
    });
    std::vector<Wish> wishes = wishes_of(candidates);
    int longest = 1;
    for (const Wish& wish : wishes) longest = std::max(longest, wish.length);
    while (!reserve(wishes, longest)) --longest;
    length_ = longest;
    if (longest == 1 && all_.empty()) patches_ = nullptr;
    const uint64_t patch_chunks = reserve_patches(wishes, longest);

    DiskTraffic change;
    double state_bytes = 0;
    bool grown = false;
    for (auto& [candidate, load, length, buffers] : wishes) {
      length = std::min(length, longest);
      change.read_bytes += load.traffic(length).read_bytes - load.traffic(1).read_bytes;
      change.written_bytes += load.traffic(length).written_bytes - load.traffic(1).written_bytes;
      for (size_t i = buffers.size(); !rehearsal && i < buffers_for(length); ++i, grown = true) {
        buffers.push_back(store_.make_buffer(Role::kOptimizerState,
                                             buffer_bytes(candidate->target, i),
                                             candidate->state->label, tier::kFirstLogFamily + i));
      }
    }
    for (const Candidate& candidate : candidates)
      state_bytes += load_of(candidate.target, 0).state_bytes;
    if (rehearsal) {
      rehearsed_state_bytes_ = state_bytes;
      rehearsed_change_ = change;
      return;
    }
    const auto patches =
        patch_chunks > 0 ? std::make_shared<PatchStore>(store_, patch_chunks) : nullptr;
    // Another thread may have taken the room meanwhile.
    if ((grown || patches) && !store_.reserve_spare(0, 0)) return;
    if (patches) patches_ = patches;

    for (const auto& [candidate, load, length, buffers] : wishes) {
      LogPtr& log = candidate->state->log;
      if (!log && length > 1) {
        log = make_log(*candidate);
        made.push_back(candidate);
      }
      if (log) log->resize(length, buffers);
      if (log && length == 1 && log->retire()) log = nullptr;
    }
  }
  for (const Candidate* candidate : made) {
    const LogPtr& log = candidate->state->log;
    Tensor& weights = *candidate->weights;
    const MutexLock lock(weights.mutex);
    weights.logs.push_back({log, weights.master ? log : nullptr});
  }
}

std::shared_ptr<PatchStore> Logs::patches() const {
  const MutexLock lock(mutex_);
  return patches_;
}

void Logs::pause() {
  const MutexLock lock(mutex_);
  for (const auto& each : all_) {
    if (const LogPtr log = each.lock()) log->retire();
  }
}

absl::StatusOr<bool> Logs::end_all() {
  const MutexLock lock(mutex_);
  patches_ = nullptr;
  bool any = false;
  Stalls stall;
  for (const auto& each : all_) {
    const LogPtr log = each.lock();
    if (!log || log->retired()) continue;
    SPILLWAY_RETURN_IF_ERROR(end_log(*log, stall));
    any = true;
  }
  all_.clear();
  copies_.charge_state("(logs)", stall);
  return any;
}

bool Logs::give_way() {
  if (!end_all().value_or(false)) return false;
  limit_ = std::max(1, length_ - 1);
  return true;
}

void Logs::note_passes(uint64_t elements, double cpu_seconds) {
  passed_elements_ += elements;
  pass_seconds_ += cpu_seconds;
}

// Any more is the state of the caller's own optimizers, which has no log.
DiskTraffic Logs::rehearsed_change(uint64_t spilled_bytes) const {
  const MutexLock lock(mutex_);
  const double share =
      std::min(1.0, static_cast<double>(spilled_bytes) / std::max(rehearsed_state_bytes_, 1.0));
  return {share * rehearsed_change_.read_bytes, share * rehearsed_change_.written_bytes};
}

void Logs::report(Stats& stats) const {
  stats.log_length = length_;
  stats.log_bytes = counters_.bytes;
  stats.logged_elements = counters_.logged_elements;
  stats.replayed_elements = counters_.replayed_elements;
  stats.ahead_elements = counters_.patched_elements;
}

}  // namespace spillway::engine
