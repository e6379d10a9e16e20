// The thread through which a rank talks to the others.
//
// Collectives need every rank to make the same call, and callers may use tensors in any order. So
// callers only queue their work. Each rank's thread offers the front of its queues, all come to the
// same decision, and that decides the next call.
#pragma once

#include <deque>

#include "engine/courier.h"

namespace spillway::engine {

// A slice on its way to this rank. Dropping it cancels what has not come yet.
class Arrival {
 public:
  explicit Arrival(const Slice& slice) : rest_(slice) {}
  virtual ~Arrival() = default;

 private:
  friend class Exchange;
  // On the exchange's thread, for each part in order. One that has a place on the device is there
  // by the time of `take`, and cannot be filled.
  virtual DeviceBytes place_of(const Slice& /*part*/) const { return {}; }
  virtual absl::Status take(const Slice& part, Fill fill) = 0;

  Slice rest_;
  uint64_t position_ = 0;
  absl::Status status_;
};

// Safe from several threads. An error is final, and reaches every rank.
class Exchange {
 public:
  // All ranks have come to do the same, and all that they queued before has been done. No rank
  // reads or changes this one's shares until it is destroyed.
  struct Meeting {
    struct Resume {
      void operator()(Exchange* exchange) const;
    };
    std::vector<std::string> notes;
    std::unique_ptr<Exchange, Resume> pause;
  };

  Exchange(std::shared_ptr<Collectives> collectives, Shares& shares, uint64_t lane_bytes);
  ~Exchange() { leave(); }
  // `device` is the engine's, and is needed if the collectives run between GPUs.
  absl::Status prepare(tier::Device* device);
  absl::Status start();
  bool on_device() const { return courier_->on_device(); }

  void request(const std::shared_ptr<Arrival>& arrival);
  absl::Status await(const Arrival& arrival, Stalls& stalls);
  // Copies the bytes, which with a stream are on the device. It waits while earlier ones fill the
  // buckets.
  absl::Status send(Slice slice, const std::byte* bytes, std::optional<DeviceStream> stream,
                    Stalls& stalls);
  void end_pass();
  // `what` follows "waits to". One thread at a time calls it, and holds no other Meeting.
  absl::StatusOr<Meeting> meet(const std::string& what, const std::string& note, Stalls& stalls);
  void retire(uint64_t serial);

  // Returns the final error, unless `status` is none.
  absl::Status fail(const absl::Status& status);
  // Serves the others until they leave too, or have asked for nothing for a while.
  void leave();

  uint64_t bucket_bytes() const { return lane_bytes_ * collectives_->ranks(); }
  void report(Stats& stats) const;

 private:
  using Clock = std::chrono::steady_clock;
  using Arrivals = std::vector<std::shared_ptr<Arrival>>;

  void run();
  // False once every rank has left.
  absl::StatusOr<bool> play_round();
  void rest();
  // `offered` keeps what the offer wants from being dropped.
  Offer make_offer(Arrivals& offered);
  void offer_reads(Offer& offer, Arrivals& offered) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void watch_time(std::span<const Offer> offers, const Round& round);
  absl::Status deliver(const Round& round, const Arrivals& offered);
  absl::Status send_buckets(const Round& round);
  absl::Status hold_meeting();

  absl::Status note_failure(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void seal() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void wake() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Counts the caller in `waiting` meanwhile.
  absl::Status wait_until(absl::FunctionRef<bool()> done, int& waiting, Stalls& stalls)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Collectives> collectives_;
  const int rank_ = collectives_->rank();
  const uint64_t lane_bytes_;
  Shares& shares_;
  tier::Device* device_ = nullptr;
  std::unique_ptr<Courier> courier_;
  std::thread thread_;
  std::once_flag joined_;
  Clock::duration nap_{};  // the thread's own

  Mutex mutex_;
  CondVar for_thread_;
  CondVar for_callers_;
  bool has_news_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point last_progress_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_own_read_ ABSL_GUARDED_BY(mutex_);

  std::deque<std::weak_ptr<Arrival>> arrivals_ ABSL_GUARDED_BY(mutex_);
  uint64_t reach_ ABSL_GUARDED_BY(mutex_) = 0;
  bool reads_alone_ ABSL_GUARDED_BY(mutex_) = false;
  int readers_waiting_ ABSL_GUARDED_BY(mutex_) = 0;

  // A ring. Those from `sent_` up to `sealed_` are full, and the next is being filled.
  std::vector<Bucket> buckets_;
  uint64_t sent_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t sealed_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t pass_ ABSL_GUARDED_BY(mutex_) = 0;
  bool sends_alone_ ABSL_GUARDED_BY(mutex_) = false;
  int senders_waiting_ ABSL_GUARDED_BY(mutex_) = 0;

  std::string meeting_ ABSL_GUARDED_BY(mutex_);
  std::string note_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> notes_ ABSL_GUARDED_BY(mutex_);
  bool paused_ ABSL_GUARDED_BY(mutex_) = false;
  int meeters_waiting_ ABSL_GUARDED_BY(mutex_) = 0;

  std::vector<uint64_t> retired_ ABSL_GUARDED_BY(mutex_);
  bool leaving_ ABSL_GUARDED_BY(mutex_) = false;
  std::string failure_ ABSL_GUARDED_BY(mutex_);  // that the others are still to hear of
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);   // once the thread touches nothing more
};

}  // namespace spillway::engine
