// Whole copies of ranges of shared tensors, gathered ahead of their use.
#pragma once

#include "engine/exchange.h"
#include "engine/replicas.h"
#include "engine/use_order.h"

namespace spillway::engine {

// A range of a shared tensor or of its gradient, as a tensor of this rank's store. One that is
// gathered on the device is only there, in a replica that it keeps pinned.
class Copy final : public Arrival {
 public:
  struct Source {
    SharePtr share;
    Slice::Array array = Slice::kValues;
    Segment range;
  };

  Copy(Core& core, int rank, Source from, std::shared_ptr<Tensor> made,
       std::atomic<uint64_t>& all_bytes);
  ~Copy() override;

  bool holds(const Source& part) const {
    return part.share == source.share && part.array == source.array &&
           source.range.begin <= part.range.begin && part.range.end <= source.range.end;
  }

  // Once it has arrived, gives the host its values too, if that lacks them.
  void bring_down();

  const Source source;
  const std::shared_ptr<Tensor> tensor;

 private:
  friend class Gatherer;
  DeviceBytes place_of(const Slice& part) const override;
  absl::Status take(const Slice& part, Fill fill) override;

  Core& core_;
  const int rank_;
  std::atomic<uint64_t>& all_bytes_;
  bool requested_ = false;
  ReplicaPtr replica_;
  std::vector<tier::EventPtr> last_tenant_;  // of the replica's block
  std::once_flag brought_down_;
};
using CopyPtr = std::shared_ptr<Copy>;

// Safe from several threads. Copies do not outlive it.
class Gatherer {
 public:
  Gatherer(Core& core, Exchange& exchange, int rank)
      : core_(core), exchange_(exchange), rank_(rank) {}

  // Keeps room for the copies that the use of one more shared tensor will take.
  void announce(uint64_t bytes);

  // Of zeros, to be overwritten.
  absl::StatusOr<CopyPtr> blank(const Copy::Source& source);
  // These start to gather one. The second counts as a use of weights, and gathers what comes next.
  // It arrives in that tier if the exchange and the room there allow, and otherwise on the host.
  absl::StatusOr<CopyPtr> fetch(const Copy::Source& source, Tier tier = Tier::kHost);
  absl::StatusOr<CopyPtr> use(const Copy::Source& source, Tier tier);
  absl::Status await(const Copy& copy, Stalls& stalls);

  // Asks the drive for this rank's part.
  void read_ahead(const Copy::Source& source);

  // Before any values change.
  void drop_copies();
  void forget(Share& share);
  // After a step.
  void begin_phase(TensorId optimizer);

 private:
  struct Known {
    std::weak_ptr<Share> share;
    Segment range;
    std::weak_ptr<Copy> copy;
    uint64_t epoch = 0;
    Tier tier = Tier::kHost;  // of its last use
  };

  CopyPtr current_copy(const Known& known) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void gather_ahead(uint64_t in_use_bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Core& core_;
  Exchange& exchange_;
  const int rank_;
  std::atomic<uint64_t> copy_bytes_ = 0;
  Mutex mutex_;
  uint64_t largest_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t total_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<tier::Announcement> room_ ABSL_GUARDED_BY(mutex_);
  UseOrder order_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<UseOrder::Symbol, Known> known_ ABSL_GUARDED_BY(mutex_);
  uint64_t epoch_ ABSL_GUARDED_BY(mutex_) = 0;         // older copies may be stale
  std::deque<CopyPtr> ahead_ ABSL_GUARDED_BY(mutex_);  // for each upcoming use
};

}  // namespace spillway::engine
