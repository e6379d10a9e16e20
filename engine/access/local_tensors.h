// Tensors and states that this process stores whole. Callers see their bytes as they would be if no
// work had been put off.
#pragma once

#include "engine/access/tensor_access.h"
#include "engine/train/gradients.h"

namespace spillway::engine {

class LocalTensor;

// Safe from several threads.
class LocalTensors {
 public:
  LocalTensors(tier::TensorStore& store, const tier::OptionalDevice& device, Schedule& schedule,
               const HostCopies& copies, Gradients& gradients, Masters& masters, States& states,
               Health& health)
      : store_(store),
        device_(device),
        schedule_(schedule),
        copies_(copies),
        gradients_(gradients),
        masters_(masters),
        states_(states),
        health_(health) {}

  // A tensor of zeros. A gradient names its `weights`.
  absl::StatusOr<std::shared_ptr<LocalTensor>> make(const TensorSpec& spec,
                                                    TensorId weights = TensorId::kNone);
  absl::StatusOr<StateAccessPtr> make_state(const TensorPtr& weights, uint64_t elements,
                                            const RuleOptions& options);

  // Refuses an access that a lease in the other tier would not see. Then it does the work that was
  // put off, as far as the access would notice: a reader of the elements before `end_elements` does
  // not wait for the update of the others.
  absl::Status make_current(Tensor& tensor, Tier tier, Access access, uint64_t end_elements) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // The same for a lease, which may leave a gradient's scale to its holder.
  absl::Status make_current(Tensor& tensor, Tier tier, LeasePart& part, uint64_t end_elements) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // Call it once a caller has written those elements of a gradient.
  void note_gradient_written(Tensor& tensor, Segment range) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // A download that replaces the host's values of that region by those at `values`.
  tier::Download download_into(const TensorPtr& tensor, Segment range,
                               const std::byte* values) const;

 private:
  friend class LocalTensor;

  static absl::Status check_trained_part(const Tensor& weights, uint64_t elements);
  absl::Status catch_up(Tensor& tensor, Access access, uint64_t end_elements) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  absl::Status store_values(Tensor& tensor, Segment range, tier::ValueSource& values) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

  tier::TensorStore& store_;
  const tier::OptionalDevice& device_;
  Schedule& schedule_;
  const HostCopies& copies_;
  Gradients& gradients_;
  Masters& masters_;
  States& states_;
  Health& health_;
  std::atomic<uint64_t> last_id_ = 0;
};

class LocalTensor final : public TensorAccess {
 public:
  LocalTensor(LocalTensors& home, const TensorPtr& own)
      : TensorAccess(own, own->elements), home_(home) {}
  ~LocalTensor() override;

  absl::StatusOr<LeasePart> open(const Range& asked, Segment range, Tier tier) override;
  void prefetch(Segment range, bool tile, Tier tier) override;
  absl::Status read(Segment range, std::byte* bytes) override { return read(range, bytes, true); }
  // Unless it `ranks` them, the chunks keep their place in the order of eviction.
  absl::Status read(Segment range, std::byte* bytes, bool ranks);
  absl::Status write(Segment range, const std::byte* bytes) override;
  // Values on the device come down in the background.
  absl::Status write_from_device(const GivenValues& values);
  absl::Status set_lowest_tier(Tier tier) override;

  absl::StatusOr<bool> back_with(const tier::SourceRuns& runs) override;
  absl::Status read_masters(Segment range, MastersAsOf moment, float* masters) override;
  absl::Status write_masters(Segment range, const float* masters) override;
  absl::StatusOr<TensorAccessPtr> make_gradient(DType dtype, uint64_t count) override;

  absl::Status accumulate(const GivenValues& values) override;
  absl::Status reset(bool present) override;

 private:
  absl::Status hand_in(tier::Download download, const GivenValues& values);

  LocalTensors& home_;
};
using LocalTensorPtr = std::shared_ptr<LocalTensor>;

inline tier::Region region_of(const TensorPtr& tensor, Segment range) {
  return {tensor, range.begin * size_of(tensor->dtype), range.size() * size_of(tensor->dtype)};
}

}  // namespace spillway::engine
