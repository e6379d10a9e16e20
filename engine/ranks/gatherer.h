// Gathers ranges of sharded tensors into tensors of this rank's own.
#pragma once

#include "engine/ranks/exchange.h"

namespace spillway::engine {

class Gatherer;

// A range of a sharded tensor or of its gradient, whole on this rank. It counts as an activation. A
// copy that is gathered on the device is only there, in a replica that it keeps pinned.
class GatheredCopy final : public PendingRead {
 public:
  struct Source {
    ShardPtr shard;
    Slice::Array array = Slice::kValues;
    Segment range;
  };

  GatheredCopy(Gatherer& gatherer, Source from, LocalTensorPtr made);
  ~GatheredCopy() override;

  bool holds(Segment range) const {
    return source.range.begin <= range.begin && range.end <= source.range.end;
  }
  // Where those elements of the whole tensor are in the copy.
  Segment place_of(Segment range) const {
    return {range.begin - source.range.begin, range.end - source.range.begin};
  }
  // Waits until it has arrived. For the host, it also starts to bring down values that only the
  // device has.
  absl::Status await(Tier tier);

  const Source source;
  const LocalTensorPtr local;

 private:
  friend class Gatherer;
  DeviceBytes device_bytes_of(const Slice& part) const override;
  absl::Status take(const Slice& part, Fill fill) override;

  Gatherer& gatherer_;
  bool requested_ = false;
  tier::ReplicaPtr replica_;
  std::vector<tier::EventPtr> last_tenant_;  // of the replica's block
  std::once_flag brought_down_;
};
using CopyPtr = std::shared_ptr<GatheredCopy>;

// Safe from several threads. Copies do not outlive it.
class Gatherer {
 public:
  Gatherer(tier::TensorStore& store, const tier::OptionalDevice& device, Schedule& schedule,
           const HostCopies& copies, LocalTensors& tensors, Exchange& exchange, int rank)
      : store_(store),
        device_(device),
        schedule_(schedule),
        copies_(copies),
        tensors_(tensors),
        exchange_(exchange),
        rank_(rank) {}

  // Reserves room for the copies that the use of one more sharded tensor will take.
  void reserve_for(uint64_t bytes);

  // A copy of zeros, to be overwritten.
  absl::StatusOr<CopyPtr> blank(const GatheredCopy::Source& source);
  // Starts to gather one. It arrives in that tier if the exchange and the room there allow, and
  // otherwise on the host.
  absl::StatusOr<CopyPtr> fetch(const GatheredCopy::Source& source, Tier tier = Tier::kHost);
  // These two are for weights, and give a copy that is current if there is one. The first is for a
  // use that has come. The second is for one that is expected, and gives null if there is no room.
  absl::StatusOr<CopyPtr> fetch_for_use(const ShardPtr& shard, Segment range, Tier tier);
  CopyPtr fetch_ahead(const ShardPtr& shard, Segment range, Tier tier);
  // Call it once the copy has arrived, when this rank's part has been read for all ranks.
  void record_use(Gatherable& tensor, const CopyPtr& copy, Tier tier);
  // Asks the drive for this rank's part.
  void read_ahead(const Shard& shard, Segment range);
  // Call it before any values change. No copy that exists now is given out again.
  void drop_copies();

 private:
  friend class GatheredCopy;
  using Key = std::tuple<uint64_t, uint64_t, uint64_t>;

  tier::Extent own_extent(const Shard& shard, Segment range) const;
  CopyPtr find(const Shard& shard, Segment range) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<CopyPtr> fetch_weights(const ShardPtr& shard, Segment range, Tier tier)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  tier::TensorStore& store_;
  const tier::OptionalDevice& device_;
  Schedule& schedule_;
  const HostCopies& copies_;
  LocalTensors& tensors_;
  Exchange& exchange_;
  const int rank_;
  std::atomic<uint64_t> copy_bytes_ = 0;

  Mutex mutex_{LockLevel::kGatherer};
  uint64_t largest_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t total_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<tier::Reservation> room_ ABSL_GUARDED_BY(mutex_);
  // By the shard's serial and the range.
  absl::flat_hash_map<Key, std::weak_ptr<GatheredCopy>> current_ ABSL_GUARDED_BY(mutex_);
  uint64_t in_use_bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // of the last use
};

}  // namespace spillway::engine
