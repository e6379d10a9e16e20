// The thread through which a rank talks to the others.
//
// Collectives need every rank to make the same call, and callers may use tensors in any order. So
// callers only queue their work. Each rank's thread offers the front of its queues, all come to the
// same decision, and that decides the next call.
#pragma once

#include <deque>

#include "engine/ranks/transport.h"

namespace spillway::engine {

// A slice on its way to this rank. Dropping it cancels what has not come yet.
class PendingRead {
 public:
  explicit PendingRead(const Slice& slice) : rest_(slice) {}
  virtual ~PendingRead() = default;

 private:
  friend class Exchange;
  // On the exchange's thread, for each part in order. One that has a place on the device is there
  // by the time of `take`, and cannot be filled.
  virtual DeviceBytes device_bytes_of(const Slice& /*part*/) const { return {}; }
  virtual absl::Status take(const Slice& part, Fill fill) = 0;

  Slice rest_;
  uint64_t position_ = 0;
  absl::Status status_;
};

// Safe from several threads. An error of this rank's health becomes final on every rank.
class Exchange {
 public:
  Exchange(std::shared_ptr<Collectives> collectives, Shards& shards, uint64_t lane_bytes,
           Health& health);
  ~Exchange() { leave(); }
  // `device` is the engine's, and is needed if the collectives run between GPUs.
  absl::Status prepare(tier::Device* device);
  absl::Status start();
  bool on_device() const { return transport_->on_device(); }

  void request(const std::shared_ptr<PendingRead>& read);
  absl::Status await(const PendingRead& read, Stalls& stalls);
  // Copies the bytes, which with a stream are on the device. It waits while earlier ones fill the
  // buckets.
  absl::Status send(Slice slice, const std::byte* bytes, std::optional<DeviceStream> stream,
                    Stalls& stalls);
  void end_pass();
  // Waits until all ranks have come to do the same, and all that they queued before has been done.
  // Returns their notes. The thread then leaves this rank's shards alone until `resume`. `what`
  // follows "waits to" in messages. One thread at a time is at a barrier.
  absl::StatusOr<std::vector<std::string>> await_barrier(const std::string& what,
                                                         const std::string& note, Stalls& stalls);
  void resume();
  void retire(uint64_t serial);

  // Serves the others until they leave too, or have asked for nothing for a while.
  void leave();

  uint64_t bucket_bytes() const { return lane_bytes_ * collectives_->ranks(); }
  void report(Stats& stats) const;

 private:
  using Clock = std::chrono::steady_clock;
  using Reads = std::vector<std::shared_ptr<PendingRead>>;

  void run();
  // False once every rank has left.
  absl::StatusOr<bool> run_cycle();
  void nap();
  // `offered` keeps what the offer wants from being dropped.
  Offer make_offer(Reads& offered);
  void offer_reads(Offer& offer, Reads& offered) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns an error once the ranks have waited for each other too long.
  absl::Status watch_time(std::span<const Offer> offers, const ExchangePlan& plan);
  absl::Status deliver(const ExchangePlan& plan, const Reads& offered);
  absl::Status send_buckets(const ExchangePlan& plan);
  absl::Status pass_barrier();

  void close_bucket() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void wake() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Counts the caller in `waiting` meanwhile.
  absl::Status wait_until(absl::FunctionRef<bool()> done, int& waiting, Stalls& stalls)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<Collectives> collectives_;
  const int rank_ = collectives_->rank();
  const uint64_t lane_bytes_;
  Shards& shards_;
  Health& health_;
  tier::Device* device_ = nullptr;
  std::unique_ptr<Transport> transport_;
  std::thread thread_;
  std::once_flag joined_;
  Clock::duration nap_{};  // the thread's own

  Mutex mutex_{LockLevel::kExchange};
  CondVar for_thread_;
  CondVar for_callers_;
  bool has_news_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point last_progress_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_own_read_ ABSL_GUARDED_BY(mutex_);

  std::deque<std::weak_ptr<PendingRead>> reads_ ABSL_GUARDED_BY(mutex_);
  uint64_t reach_ ABSL_GUARDED_BY(mutex_) = 0;
  bool reads_alone_ ABSL_GUARDED_BY(mutex_) = false;
  int readers_waiting_ ABSL_GUARDED_BY(mutex_) = 0;

  // A ring. Those from `sent_` up to `closed_` are full, and the next is being filled.
  std::vector<Bucket> buckets_;
  uint64_t sent_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t closed_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t pass_ ABSL_GUARDED_BY(mutex_) = 0;
  bool sends_alone_ ABSL_GUARDED_BY(mutex_) = false;
  int senders_waiting_ ABSL_GUARDED_BY(mutex_) = 0;

  std::string barrier_ ABSL_GUARDED_BY(mutex_);
  std::string note_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> notes_ ABSL_GUARDED_BY(mutex_);
  bool paused_ ABSL_GUARDED_BY(mutex_) = false;
  int barriers_waiting_ ABSL_GUARDED_BY(mutex_) = 0;

  std::vector<uint64_t> retired_ ABSL_GUARDED_BY(mutex_);
  bool leaving_ ABSL_GUARDED_BY(mutex_) = false;
  // Why the thread has ended. Once this is set, it touches no caller's memory any more.
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
  const Health::Watch watch_;
};

}  // namespace spillway::engine
