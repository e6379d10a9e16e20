// A group of several ranks, which shard the tensors that they share.
#pragma once

#include "engine/ranks/sharded_gradient.h"

namespace spillway::engine {

// These two come before the group exists, and all ranks call them together.
absl::StatusOr<Seat> find_seat(Collectives& collectives);
// Returns the most bytes that go from one rank to another at a time.
absl::StatusOr<uint64_t> agree_on_settings(Collectives& collectives,
                                           const absl::StatusOr<Settings>& own);

class ShardedGroup final : public Group {
 public:
  ShardedGroup(const std::shared_ptr<Collectives>& collectives, uint64_t lane_bytes,
               tier::TensorStore& store, const tier::OptionalDevice& device, Schedule& schedule,
               const HostCopies& copies, States& states, LocalTensors& tensors,
               const Registry& registry, StallLog& stalls, Health& health);
  ~ShardedGroup() override { leave(); }
  // All ranks call it together, each with the result of opening the device that its collectives
  // need.
  absl::Status start(const absl::Status& device_opened);

  int rank() const override { return collectives_.rank(); }
  int ranks() const override { return collectives_.ranks(); }
  absl::StatusOr<Barrier> barrier(const std::string& what,
                                  const absl::StatusOr<std::string>& own) override {
    return peers_.barrier(what, own);
  }
  absl::StatusOr<TensorAccessPtr> add(const TensorSpec& spec) override;
  absl::StatusOr<StateAccessPtr> add_state(const TensorAccessPtr& weights, uint64_t elements,
                                           const RuleOptions& options) override;
  absl::StatusOr<std::vector<TensorPtr>> gradients_of(std::span<const Parameter> parameters,
                                                      const std::string& what) override;
  void note_step(std::span<const Parameter> parameters) override;
  absl::Status end_backward() override;
  void leave() override;
  void report(Stats& stats) const override { exchange_.report(stats); }

 private:
  absl::StatusOr<std::shared_ptr<ShardedTensor>> find_sharded(TensorId id) const;
  absl::StatusOr<ShardedGradient::Mark> mark_of(const Parameter& parameter,
                                                const ShardedTensor& weights) const;

  Collectives& collectives_;  // the exchange keeps it
  const Health& health_;
  Shards shards_;
  Exchange exchange_;
  Gatherer gatherer_;
  Peers peers_;
  const ShardedTensor::Home home_;
};

}  // namespace spillway::engine
