// Tensors, gradients and states of which each rank stores a shard.
//
// Reading one gathers it from its owners. Writing one is a call that all ranks make together, and
// rank 0's values count. A gradient's values are sent to their owners as they come.
#pragma once

#include "engine/ranks/peers.h"

namespace spillway::engine {

// This rank's claim on a shard. When it ends, the other ranks hear that this one has no more use
// for their shards, and they keep serving each other until all have said so.
class ShardClaim {
 public:
  ShardClaim(Exchange& exchange, ShardPtr claimed)
      : shard(std::move(claimed)), exchange_(exchange) {}
  ~ShardClaim() { exchange_.retire(shard->serial); }
  ShardClaim(const ShardClaim&) = delete;
  ShardClaim& operator=(const ShardClaim&) = delete;

  // Starts a version of the weights' gradient.
  Version next_version();
  void note_step();

  const ShardPtr shard;

 private:
  Exchange& exchange_;
  Mutex mutex_;
  Version last_version_ ABSL_GUARDED_BY(mutex_);
};

// Sharded values, which are weights unless this is a ShardedGradient.
class ShardedTensor : public TensorAccess,
                      public Gatherable,
                      public std::enable_shared_from_this<ShardedTensor> {
 public:
  // What every sharded tensor of a rank works through.
  struct Home {
    const tier::OptionalDevice& device;
    Schedule& schedule;
    States& states;
    LocalTensors& tensors;
    Exchange& exchange;
    Gatherer& gatherer;
    Peers& peers;
    int rank;
  };

  ShardedTensor(const Home& home, std::shared_ptr<ShardClaim> held, TensorPtr own);
  ~ShardedTensor() override;

  absl::StatusOr<LeasePart> open(const Range& asked, Segment range, Tier tier) override;
  void prefetch(Segment range, bool tile, Tier tier) override;
  absl::Status read(Segment range, std::byte* bytes) override;
  absl::Status write(Segment range, const std::byte* bytes) override;
  absl::Status set_lowest_tier(Tier tier) override;
  absl::Status read_masters(Segment range, MastersAsOf moment, float* masters) override;
  absl::Status write_masters(Segment range, const float* masters) override;
  absl::StatusOr<TensorAccessPtr> make_gradient(DType dtype, uint64_t count) override;
  std::shared_ptr<void> gather_ahead(Segment range, Tier tier) override;

  // Refuses to train anything but all of its elements.
  absl::Status check_trained_whole(uint64_t count) const;

  const std::shared_ptr<ShardClaim> claim;

 protected:
  using Action = absl::FunctionRef<absl::Status()>;

  Shard& shard() const { return *claim->shard; }
  Slice::Array array() const { return tensor->is_gradient() ? Slice::kGradient : Slice::kValues; }
  std::string text_of(Segment range) const;

  // A gradient replaces these three. They start the copy for a lease, run a read, and are the
  // barrier with which a write begins.
  virtual absl::StatusOr<CopyPtr> fetch_for_lease(Segment range, Tier tier);
  virtual absl::Status run_read(Segment /*range*/, Action read) { return read(); }
  virtual absl::Status begin_write(const std::string& what);

  const Home& home_;

 private:
  // A copy that leases hold. What they write goes to the owners when the last of them ends.
  struct HeldCopy {
    CopyPtr copy;
    int holders = 0;
    std::optional<Segment> written;
    bool must_agree = false;  // see Range::same_on_all_ranks
    bool stale = false;
  };
  class Hold;

  // Null unless a lease holds all of that range.
  std::unique_ptr<Hold> hold_again(Segment range);
  void release(const std::shared_ptr<HeldCopy>& held);
  absl::Status check_agreement(const HeldCopy& held);
  absl::Status write_with(Segment range, Action send_values);

  Mutex mutex_;
  std::vector<std::shared_ptr<HeldCopy>> held_ ABSL_GUARDED_BY(mutex_);
};

// The state of which this rank has that shard.
StateAccessPtr make_sharded_state(const ShardedTensor::Home& home, ShardPtr shard);

}  // namespace spillway::engine
