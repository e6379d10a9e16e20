// Chooses the groups and the blocks in which micro-batches take turns, for the tiers as they are.
#pragma once

#include "engine/access/group.h"
#include "spillway/interleaving.h"

namespace spillway::engine {

// Safe from several threads.
class Interleaver {
 public:
  Interleaver(tier::TensorStore& store, const tier::OptionalDevice& device)
      : store_(store), device_(device) {}

  // As Engine::plan_interleaving.
  absl::StatusOr<Interleaving> plan(const MicroBatchProfile& profile, uint64_t micro_batches,
                                    Group& ranks);
  void report(Stats& stats) const { stats.group_size = group_size_; }

 private:
  Interleaving plan_own(const MicroBatchProfile& profile, uint64_t micro_batches, int ranks);
  // Makes sure that the store can take that much more.
  bool reserve(uint64_t bytes) const;

  tier::TensorStore& store_;
  const tier::OptionalDevice& device_;
  std::atomic<uint64_t> group_size_ = 1;
  // What the last plan keeps alive outside the store, beyond what a plain loop does.
  std::atomic<uint64_t> added_bytes_ = 0;
};

}  // namespace spillway::engine
