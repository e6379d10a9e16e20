// The gradient of sharded weights. Its values are with their owners, who keep the ranks' mean.
#pragma once

#include "engine/ranks/sharded_tensor.h"

namespace spillway::engine {

class ShardedGradient final : public ShardedTensor {
 public:
  // What a rank knows of a gradient by itself.
  struct Mark {
    Version version;
    uint64_t present = 0;
  };

  using ShardedTensor::ShardedTensor;
  ~ShardedGradient() override { Shards::discard(shard(), mark().version); }

  absl::Status accumulate(const GivenValues& values) override;
  absl::Status reset(bool present) override;
  Mark mark() const;

 private:
  absl::StatusOr<CopyPtr> fetch_for_lease(Segment range, Tier tier) override;
  absl::Status run_read(Segment range, Action read) override;
  absl::Status begin_write(const std::string& what) override {
    return settle(what, /*writes=*/true);
  }

  // Starts a version unless the gradient has one, and returns that.
  Version start(bool present);
  // A barrier, after which the owners' values are those of this gradient.
  absl::Status settle(const std::string& what, bool writes);

  mutable Mutex mutex_{LockLevel::kGradientMark};
  Mark mark_ ABSL_GUARDED_BY(mutex_);
};

absl::Status versions_differ(const Tensor& weights);

}  // namespace spillway::engine
