#include "engine/exchange.h"

#include <absl/strings/str_cat.h>

#include "core/status.h"
#include "core/stopwatch.h"

namespace spillway::engine {
namespace {

using std::chrono_literals::operator""ms, std::chrono_literals::operator""s,
    std::chrono_literals::operator""us;

constexpr size_t kBuckets = Courier::kBuckets;
// A rank with nothing to ask still takes part in rounds, at intervals that grow between these.
constexpr auto kShortestNap = 500us;
constexpr auto kLongestNap = 32ms;
// After this, a rank takes it that the others are not going to read what it reads.
constexpr auto kReadPatience = 1s;
// The same for gradients. It is longer, since going ahead changes the order of their sums.
constexpr auto kSendPatience = 30s;
// A position has the bytes below this bit, and the passes from it on.
constexpr int kPassShift = 44;
// How long a rank that has ended waits for the others to ask for something.
constexpr auto kLinger = 10s;

}  // namespace

Exchange::Exchange(std::shared_ptr<Collectives> collectives, Shares& shares, uint64_t lane_bytes)
    : collectives_(std::move(collectives)), lane_bytes_(lane_bytes), shares_(shares) {}

absl::Status Exchange::prepare(tier::Device* device) {
  device_ = device;
  SPILLWAY_ASSIGN_OR_RETURN(courier_, Courier::create(*collectives_, shares_, lane_bytes_, device));
  for (size_t i = 0; i < kBuckets; ++i) buckets_.push_back(courier_->make_bucket(i));
  return absl::OkStatus();
}

absl::Status Exchange::start() {
  SPILLWAY_ASSIGN_OR_RETURN(thread_, try_start_thread("spillway-ranks", [this] { run(); }));
  return absl::OkStatus();
}

void Exchange::wake() {
  has_news_ = true;
  for_thread_.notify_one();
}

absl::Status Exchange::wait_until(absl::FunctionRef<bool()> done, int& waiting, Stalls& stalls) {
  if (done()) return absl::OkStatus();
  const Stopwatch waited;
  last_own_read_ = last_progress_ = Clock::now();
  ++waiting;
  wake();
  while (!done() && ended_.ok()) for_callers_.wait(mutex_);
  --waiting;
  stalls.rank_seconds += waited.seconds();
  return done() ? absl::OkStatus() : ended_;
}

void Exchange::request(const std::shared_ptr<Arrival>& arrival) {
  const MutexLock lock(mutex_);
  if (arrival->rest_.bytes() == 0 || !ended_.ok()) return;
  arrival->position_ = std::exchange(reach_, reach_ + arrival->rest_.bytes());
  arrivals_.push_back(arrival);
  wake();
}

absl::Status Exchange::await(const Arrival& arrival, Stalls& stalls) {
  const MutexLock lock(mutex_);
  SPILLWAY_RETURN_IF_ERROR(
      wait_until([&] { return arrival.rest_.bytes() == 0; }, readers_waiting_, stalls));
  return arrival.status_;
}

void Exchange::seal() {
  if (sealed_ - sent_ == kBuckets || buckets_[sealed_ % kBuckets].slices().empty()) return;
  buckets_[sealed_++ % kBuckets].pass = pass_;
  wake();
}

absl::Status Exchange::send(Slice slice, const std::byte* bytes, std::optional<DeviceStream> stream,
                            Stalls& stalls) {
  const MutexLock lock(mutex_);
  while (slice.bytes() > 0) {
    SPILLWAY_RETURN_IF_ERROR(ended_);
    SPILLWAY_RETURN_IF_ERROR(wait_until(
        [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return sealed_ - sent_ < kBuckets; },
        senders_waiting_, stalls));
    const absl::StatusOr<uint64_t> added = buckets_[sealed_ % kBuckets].add(slice, bytes, stream);
    if (!added.ok()) return note_failure(added.status());
    const uint64_t taken = *added;
    slice.begin += taken;
    bytes += taken;
    if (slice.bytes() > 0) seal();
  }
  return absl::OkStatus();
}

void Exchange::end_pass() {
  const MutexLock lock(mutex_);
  seal();
  reach_ = ++pass_ << kPassShift;
  wake();
}

absl::StatusOr<Exchange::Meeting> Exchange::meet(const std::string& what, const std::string& note,
                                                 Stalls& stalls) {
  const MutexLock lock(mutex_);
  seal();
  meeting_ = what;
  note_ = note;
  SPILLWAY_RETURN_IF_ERROR(
      wait_until([this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return meeting_.empty(); },
                 meeters_waiting_, stalls));
  return Meeting{std::move(notes_), std::unique_ptr<Exchange, Meeting::Resume>(this)};
}

void Exchange::Meeting::Resume::operator()(Exchange* exchange) const {
  const MutexLock lock(exchange->mutex_);
  exchange->paused_ = false;
  exchange->for_thread_.notify_one();
}

void Exchange::retire(uint64_t serial) {
  const MutexLock lock(mutex_);
  retired_.push_back(serial);
  wake();
}

absl::Status Exchange::fail(const absl::Status& status) {
  if (status.ok()) return status;
  const MutexLock lock(mutex_);
  return note_failure(status);
}

absl::Status Exchange::note_failure(const absl::Status& status) {
  if (failure_.empty())
    failure_ = absl::StrCat("on rank ", rank_, ": ", std::string(status.message()));
  wake();
  return absl::AbortedError(failure_);
}

void Exchange::leave() {
  std::call_once(joined_, [this] {
    {
      const MutexLock lock(mutex_);
      leaving_ = true;
      last_progress_ = Clock::now();
      wake();
    }
    if (thread_.joinable()) thread_.join();
  });
}

void Exchange::report(Stats& stats) const {
  stats.sent_bytes = courier_->sent_bytes;
  stats.received_bytes = courier_->received_bytes;
}

void Exchange::run() {
  const Unattended unattended;
  if (device_ != nullptr) device_->adopt_thread();
  absl::StatusOr<bool> goes_on = true;
  while (goes_on.value_or(false)) {
    rest();
    goes_on = play_round();
  }
  const MutexLock lock(mutex_);
  ended_ = goes_on.ok() ? absl::FailedPreconditionError("this rank has left the others")
                        : goes_on.status();
  for_callers_.notify_all();
}

// A rank whose caller waits goes straight on, and then waits within the next collective.
void Exchange::rest() {
  const MutexLock lock(mutex_);
  while (paused_) for_thread_.wait(mutex_);
  const Clock::time_point until = Clock::now() + nap_;
  while (!has_news_ && readers_waiting_ + senders_waiting_ + meeters_waiting_ == 0 &&
         for_thread_.wait_until(mutex_, until)) {
  }
  nap_ = std::clamp<Clock::duration>(has_news_ ? nap_.zero() : 2 * nap_, kShortestNap, kLongestNap);
}

absl::StatusOr<bool> Exchange::play_round() {
  fail(courier_->fault.ok() ? shares_.health() : courier_->fault).IgnoreError();
  Arrivals offered;
  SPILLWAY_ASSIGN_OR_RETURN(const auto texts,
                            gather_texts(*collectives_, make_offer(offered).encoded()));
  std::vector<Offer> offers;
  offers.reserve(texts.size());
  for (const std::string& text : texts) offers.push_back(Offer::decode(text));
  SPILLWAY_ASSIGN_OR_RETURN(const Round round, Round::decide(offers));
  // A rank that has marked its lanes with a fault has said so in its offer by now.
  if (!courier_->all_sound()) {
    return absl::DataLossError("the collectives have delivered other bytes than the ranks sent");
  }

  if (round.has_reads) SPILLWAY_RETURN_IF_ERROR(deliver(round, offered));
  if (round.has_buckets) SPILLWAY_RETURN_IF_ERROR(send_buckets(round));
  for (const Offer& offer : offers) {
    for (const uint64_t serial : offer.retired) shares_.retire(serial);
  }
  watch_time(offers, round);
  if (round.meets) SPILLWAY_RETURN_IF_ERROR(hold_meeting());
  return !round.ends;
}

Offer Exchange::make_offer(Arrivals& offered) {
  const MutexLock lock(mutex_);
  has_news_ = false;
  Offer offer{.retired = std::exchange(retired_, {}), .failure = failure_};
  offer.state = {.reach = reach_,
                 .pass = sent_ < sealed_ ? buckets_[sent_ % kBuckets].pass : pass_,
                 .in_line = !leaving_ && meeting_.empty() && senders_waiting_ == 0,
                 .reads_alone = reads_alone_ || !meeting_.empty(),
                 .sends_alone = sends_alone_,
                 .leaving = leaving_};
  if (leaving_) return offer;
  offer_reads(offer, offered);
  if (sent_ < sealed_) offer.bucket = buckets_[sent_ % kBuckets].slices();
  if (offer.wanted.empty() && offer.bucket.empty()) offer.meeting = meeting_;
  return offer;
}

void Exchange::offer_reads(Offer& offer, Arrivals& offered) {
  while (!arrivals_.empty() && arrivals_.front().expired()) arrivals_.pop_front();
  Lanes lanes(collectives_->ranks(), lane_bytes_);
  for (const std::weak_ptr<Arrival>& queued : arrivals_) {
    const Arrival* const arrival = offered.emplace_back(queued.lock()).get();
    if (arrival == nullptr) {
      offered.pop_back();
      continue;
    }
    const Slice part = lanes.take(arrival->rest_);
    if (part.bytes() > 0) offer.wanted.push_back({part, arrival->position_});
    if (part.end < arrival->rest_.end) break;
  }
}

void Exchange::watch_time(std::span<const Offer> offers, const Round& round) {
  const MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (!round.reads[rank_].empty()) last_own_read_ = now;
  if (readers_waiting_ > 0 && now - last_own_read_ > kReadPatience) reads_alone_ = true;
  if (round.has_reads || round.has_buckets || round.meets) {
    last_progress_ = now;
    nap_ = nap_.zero();
    return;
  }
  if (!failure_.empty()) return;
  const std::chrono::milliseconds timeout = collectives_->timeout();
  if (senders_waiting_ > 0 &&
      now - last_progress_ > std::min<Clock::duration>(kSendPatience, timeout / 4)) {
    sends_alone_ = true;
  }
  if (leaving_ && now - last_progress_ > std::min<Clock::duration>(kLinger, timeout)) {
    failure_ = absl::StrCat("rank ", rank_, " has ended, and its share of the model with it");
  } else if (senders_waiting_ + meeters_waiting_ > 0 && now - last_progress_ > timeout) {
    failure_ =
        absl::StrCat("the ranks have waited for each other for ",
                     std::chrono::duration<double>(timeout).count(), " s: ", describe(offers));
  }
}

absl::Status Exchange::deliver(const Round& round, const Arrivals& offered) {
  std::vector<DeviceBytes> targets;
  for (const Slice& part : round.reads[rank_])
    targets.push_back(offered[targets.size()]->place_of(part));
  size_t next = 0;
  return courier_->gather(round, targets, [&](const Slice& part, Fill fill) {
    Arrival& arrival = *offered[next++];
    // Only this thread writes it.
    const absl::Status status = arrival.status_.ok() ? arrival.take(part, fill) : arrival.status_;
    const MutexLock lock(mutex_);
    arrival.status_ = status;
    arrival.rest_.begin = part.end;
    arrival.position_ += part.bytes();
    if (arrival.rest_.bytes() > 0) return;
    // Any that were before it have been dropped.
    while (arrivals_.front().expired()) arrivals_.pop_front();
    arrivals_.pop_front();
    for_callers_.notify_all();
  });
}

absl::Status Exchange::send_buckets(const Round& round) {
  Bucket* own = nullptr;
  if (!round.buckets[rank_].empty()) {
    const MutexLock lock(mutex_);
    own = &buckets_[sent_ % kBuckets];
  }
  SPILLWAY_RETURN_IF_ERROR(courier_->scatter(round, own));
  if (own == nullptr) return absl::OkStatus();
  const MutexLock lock(mutex_);
  own->clear();
  ++sent_;
  for_callers_.notify_all();
  return absl::OkStatus();
}

absl::Status Exchange::hold_meeting() {
  std::string note;
  {
    const MutexLock lock(mutex_);
    note = std::move(note_);
  }
  SPILLWAY_ASSIGN_OR_RETURN(std::vector<std::string> notes, gather_texts(*collectives_, note));
  const MutexLock lock(mutex_);
  notes_ = std::move(notes);
  meeting_.clear();
  reach_ = pass_ = 0;
  reads_alone_ = sends_alone_ = false;
  paused_ = true;
  for_callers_.notify_all();
  return absl::OkStatus();
}

}  // namespace spillway::engine
