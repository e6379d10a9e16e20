#include "engine/ranks/exchange.h"

#include <absl/strings/str_cat.h>

#include "core/status.h"
#include "core/stopwatch.h"

namespace spillway::engine {
namespace {

using std::chrono_literals::operator""ms, std::chrono_literals::operator""s,
    std::chrono_literals::operator""us;

constexpr size_t kBuckets = Transport::kBuckets;
// A rank with nothing to ask still takes part in cycles, at intervals that grow between these.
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

Exchange::Exchange(std::shared_ptr<Collectives> collectives, Shards& shards, uint64_t lane_bytes,
                   Health& health)
    : collectives_(std::move(collectives)),
      lane_bytes_(lane_bytes),
      shards_(shards),
      health_(health),
      watch_(health, [this] {
        const MutexLock lock(mutex_);
        wake();
      }) {}

absl::Status Exchange::prepare(tier::Device* device) {
  device_ = device;
  SPILLWAY_ASSIGN_OR_RETURN(
      transport_, Transport::create(*collectives_, shards_, health_, lane_bytes_, device));
  for (size_t i = 0; i < kBuckets; ++i) buckets_.push_back(transport_->make_bucket(i));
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

void Exchange::request(const std::shared_ptr<PendingRead>& read) {
  const MutexLock lock(mutex_);
  if (read->rest_.bytes() == 0 || !ended_.ok()) return;
  read->position_ = std::exchange(reach_, reach_ + read->rest_.bytes());
  reads_.push_back(read);
  wake();
}

absl::Status Exchange::await(const PendingRead& read, Stalls& stalls) {
  const MutexLock lock(mutex_);
  SPILLWAY_RETURN_IF_ERROR(
      wait_until([&] { return read.rest_.bytes() == 0; }, readers_waiting_, stalls));
  return read.status_;
}

void Exchange::close_bucket() {
  if (closed_ - sent_ == kBuckets || buckets_[closed_ % kBuckets].slices().empty()) return;
  buckets_[closed_++ % kBuckets].pass = pass_;
  wake();
}

absl::Status Exchange::send(Slice slice, const std::byte* bytes, std::optional<DeviceStream> stream,
                            Stalls& stalls) {
  absl::Status packed;
  while (slice.bytes() > 0) {
    const MutexLock lock(mutex_);
    SPILLWAY_RETURN_IF_ERROR(ended_);
    SPILLWAY_RETURN_IF_ERROR(wait_until(
        [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return closed_ - sent_ < kBuckets; },
        senders_waiting_, stalls));
    const absl::StatusOr<uint64_t> added = buckets_[closed_ % kBuckets].add(slice, bytes, stream);
    packed = added.status();
    if (!packed.ok()) break;
    const uint64_t taken = *added;
    slice.begin += taken;
    bytes += taken;
    if (slice.bytes() > 0) close_bucket();
  }
  return health_.fail(packed);
}

void Exchange::end_pass() {
  const MutexLock lock(mutex_);
  close_bucket();
  reach_ = ++pass_ << kPassShift;
  wake();
}

absl::StatusOr<std::vector<std::string>> Exchange::await_barrier(const std::string& what,
                                                                 const std::string& note,
                                                                 Stalls& stalls) {
  const MutexLock lock(mutex_);
  close_bucket();
  barrier_ = what;
  note_ = note;
  SPILLWAY_RETURN_IF_ERROR(
      wait_until([this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return barrier_.empty(); },
                 barriers_waiting_, stalls));
  return std::move(notes_);
}

void Exchange::resume() {
  const MutexLock lock(mutex_);
  paused_ = false;
  for_thread_.notify_one();
}

void Exchange::retire(uint64_t serial) {
  const MutexLock lock(mutex_);
  retired_.push_back(serial);
  wake();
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
  stats.sent_bytes = transport_->sent_bytes;
  stats.received_bytes = transport_->received_bytes;
}

void Exchange::run() {
  StallLog::ignore_this_thread();
  if (device_ != nullptr) device_->adopt_thread();
  absl::StatusOr<bool> goes_on = true;
  while (goes_on.value_or(false)) {
    nap();
    goes_on = run_cycle();
  }
  const absl::Status failure = health_.fail(goes_on.status());
  const MutexLock lock(mutex_);
  ended_ = failure.ok() ? absl::FailedPreconditionError("this rank has left the others")
                        : goes_on.status();
  for_callers_.notify_all();
}

// A rank whose caller waits goes straight on, and then waits within the next collective.
void Exchange::nap() {
  const MutexLock lock(mutex_);
  while (paused_) for_thread_.wait(mutex_);
  const Clock::time_point until = Clock::now() + nap_;
  while (!has_news_ && readers_waiting_ + senders_waiting_ + barriers_waiting_ == 0 &&
         for_thread_.wait_until(mutex_, until)) {
  }
  nap_ = std::clamp<Clock::duration>(has_news_ ? nap_.zero() : 2 * nap_, kShortestNap, kLongestNap);
}

absl::StatusOr<bool> Exchange::run_cycle() {
  Reads offered;
  SPILLWAY_ASSIGN_OR_RETURN(const auto texts,
                            gather_texts(*collectives_, make_offer(offered).encoded()));
  std::vector<Offer> offers;
  offers.reserve(texts.size());
  for (const std::string& text : texts) offers.push_back(Offer::decode(text));
  SPILLWAY_ASSIGN_OR_RETURN(const ExchangePlan plan, ExchangePlan::decide(offers));
  // A rank that has marked its lanes with a failure has said so in its offer by now.
  if (!transport_->all_sound()) {
    return absl::DataLossError("the collectives have delivered other bytes than the ranks sent");
  }

  if (plan.has_reads) SPILLWAY_RETURN_IF_ERROR(deliver(plan, offered));
  if (plan.has_buckets) SPILLWAY_RETURN_IF_ERROR(send_buckets(plan));
  for (const Offer& offer : offers) {
    for (const uint64_t serial : offer.retired) shards_.retire(serial);
  }
  health_.fail(watch_time(offers, plan)).IgnoreError();
  if (plan.at_barrier) SPILLWAY_RETURN_IF_ERROR(pass_barrier());
  return !plan.ends;
}

Offer Exchange::make_offer(Reads& offered) {
  const MutexLock lock(mutex_);
  has_news_ = false;
  Offer offer{.reach = reach_,
              .pass = sent_ < closed_ ? buckets_[sent_ % kBuckets].pass : pass_,
              .in_line = !leaving_ && barrier_.empty() && senders_waiting_ == 0,
              .reads_alone = reads_alone_ || !barrier_.empty(),
              .sends_alone = sends_alone_,
              .leaving = leaving_,
              .retired = std::exchange(retired_, {}),
              .failure = std::string(health_.status().message())};
  if (leaving_) return offer;
  offer_reads(offer, offered);
  if (sent_ < closed_) offer.bucket = buckets_[sent_ % kBuckets].slices();
  if (offer.wanted.empty() && offer.bucket.empty()) offer.barrier = barrier_;
  return offer;
}

void Exchange::offer_reads(Offer& offer, Reads& offered) {
  while (!reads_.empty() && reads_.front().expired()) reads_.pop_front();
  Lanes lanes(collectives_->ranks(), lane_bytes_);
  for (const std::weak_ptr<PendingRead>& queued : reads_) {
    const PendingRead* const read = offered.emplace_back(queued.lock()).get();
    if (read == nullptr) {
      offered.pop_back();
      continue;
    }
    const Slice part = lanes.take(read->rest_);
    if (part.bytes() > 0) offer.wanted.push_back({part, read->position_});
    if (part.end < read->rest_.end) break;
  }
}

absl::Status Exchange::watch_time(std::span<const Offer> offers, const ExchangePlan& plan) {
  const MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (!plan.reads[rank_].empty()) last_own_read_ = now;
  if (readers_waiting_ > 0 && now - last_own_read_ > kReadPatience) reads_alone_ = true;
  if (plan.has_reads || plan.has_buckets || plan.at_barrier) {
    last_progress_ = now;
    nap_ = nap_.zero();
    return absl::OkStatus();
  }
  const std::chrono::milliseconds timeout = collectives_->timeout();
  if (senders_waiting_ > 0 &&
      now - last_progress_ > std::min<Clock::duration>(kSendPatience, timeout / 4)) {
    sends_alone_ = true;
  }
  if (leaving_ && now - last_progress_ > std::min<Clock::duration>(kLinger, timeout)) {
    return absl::AbortedError(
        absl::StrCat("rank ", rank_, " has ended, and its share of the model with it"));
  }
  if (senders_waiting_ + barriers_waiting_ == 0 || now - last_progress_ <= timeout)
    return absl::OkStatus();
  return absl::AbortedError(absl::StrCat("the ranks have waited for each other for ",
                                         std::chrono::duration<double>(timeout).count(),
                                         " s: ", describe(offers)));
}

absl::Status Exchange::deliver(const ExchangePlan& plan, const Reads& offered) {
  std::vector<DeviceBytes> targets;
  for (const Slice& part : plan.reads[rank_])
    targets.push_back(offered[targets.size()]->device_bytes_of(part));
  size_t next = 0;
  return transport_->gather(plan, targets, [&](const Slice& part, Fill fill) {
    PendingRead& read = *offered[next++];
    // Only this thread writes it.
    const absl::Status status = read.status_.ok() ? read.take(part, fill) : read.status_;
    const MutexLock lock(mutex_);
    read.status_ = status;
    read.rest_.begin = part.end;
    read.position_ += part.bytes();
    if (read.rest_.bytes() > 0) return;
    // Any that were before it have been dropped.
    while (reads_.front().expired()) reads_.pop_front();
    reads_.pop_front();
    for_callers_.notify_all();
  });
}

absl::Status Exchange::send_buckets(const ExchangePlan& plan) {
  Bucket* own = nullptr;
  if (!plan.buckets[rank_].empty()) {
    const MutexLock lock(mutex_);
    own = &buckets_[sent_ % kBuckets];
  }
  SPILLWAY_RETURN_IF_ERROR(transport_->scatter(plan, own));
  if (own == nullptr) return absl::OkStatus();
  const MutexLock lock(mutex_);
  own->clear();
  ++sent_;
  for_callers_.notify_all();
  return absl::OkStatus();
}

absl::Status Exchange::pass_barrier() {
  std::string note;
  {
    const MutexLock lock(mutex_);
    note = std::move(note_);
  }
  SPILLWAY_ASSIGN_OR_RETURN(std::vector<std::string> notes, gather_texts(*collectives_, note));
  const MutexLock lock(mutex_);
  notes_ = std::move(notes);
  barrier_.clear();
  reach_ = pass_ = 0;
  reads_alone_ = sends_alone_ = false;
  paused_ = true;
  for_callers_.notify_all();
  return absl::OkStatus();
}

}  // namespace spillway::engine
