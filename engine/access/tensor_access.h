// What can be done with a tensor or a state that a caller has an id of. Each is local or sharded
// from the moment that it is made. Above this seam only checkpoints, and the few calls that do not
// apply to a sharded tensor, ask which.
#pragma once

#include "engine/train/masters.h"
#include "engine/train/states.h"

namespace spillway::engine {

// A range that a lease is to hold, as elements of a tensor that this process stores.
struct LeasePart {
  // What other ranks have to do for the range. Its destruction sends them what the lease wrote.
  class Remote {
   public:
    virtual ~Remote() = default;
    // Waits until `tensor` has the values, for a lease in that tier.
    virtual absl::Status await(Tier tier) = 0;
    // The lease has its memory, so what it may write counts as written from now on.
    virtual void note_granted() = 0;
  };

  TensorPtr tensor;
  Segment range;
  Access access = Access::kRead;
  bool tile = false;
  std::unique_ptr<Remote> remote;  // null for a local tensor
  std::optional<float> scale;      // if the caller will apply a gradient's scale
};

// Values for some elements of a tensor, in the caller's memory.
struct GivenValues {
  const std::byte* data = nullptr;
  Segment range;
  bool as_whole = false;  // the caller gave no offset
  // With a stream they are on the device. See Engine::accumulate for the owner.
  std::optional<DeviceStream> stream;
  std::shared_ptr<const void> owner;
  // If they are a sum on the device that takes the place of a gradient's values, this is its dtype.
  std::optional<DType> replacing_in;
};

// Ranges have been checked against `elements`. The tensor is removed when this is destroyed. Safe
// from several threads.
class TensorAccess {
 public:
  TensorAccess(TensorPtr own, uint64_t whole_elements)
      : tensor(std::move(own)), elements(whole_elements) {}
  virtual ~TensorAccess() = default;
  TensorAccess(const TensorAccess&) = delete;
  TensorAccess& operator=(const TensorAccess&) = delete;

  absl::StatusOr<Segment> check_range(uint64_t offset_elements, uint64_t count) const {
    return engine::check_range(*tensor, elements, offset_elements, count);
  }

  // `asked` has the access and the flags of the range.
  virtual absl::StatusOr<LeasePart> open(const Range& asked, Segment range, Tier tier) = 0;
  virtual void prefetch(Segment range, bool tile, Tier tier) = 0;
  virtual absl::Status read(Segment range, std::byte* bytes) = 0;
  virtual absl::Status write(Segment range, const std::byte* bytes) = 0;
  virtual absl::Status set_lowest_tier(Tier tier) = 0;

  // These are for weights. The first is as Store::back_with_files.
  virtual absl::StatusOr<bool> back_with(const tier::SourceRuns& /*runs*/) { return false; }
  virtual absl::Status read_masters(Segment range, MastersAsOf moment, float* masters) = 0;
  virtual absl::Status write_masters(Segment range, const float* masters) = 0;
  virtual absl::StatusOr<std::shared_ptr<TensorAccess>> make_gradient(DType dtype,
                                                                      uint64_t count) = 0;

  // These are for gradients.
  virtual absl::Status accumulate(const GivenValues& /*values*/) { return not_a_gradient(); }
  virtual absl::Status reset(bool /*present*/) { return not_a_gradient(); }
  absl::Status not_a_gradient() const {
    return absl::InvalidArgumentError(tensor->name() +
                                      " is not a gradient; use the id that add_gradient returned");
  }

  // What this process stores of it: all of it, this rank's shard, or for a sharded gradient
  // nothing.
  const TensorPtr tensor;
  const uint64_t elements;
};
using TensorAccessPtr = std::shared_ptr<TensorAccess>;

// Callers hold the engine's turn.
class StateAccess {
 public:
  explicit StateAccess(StatePtr own) : state(std::move(own)) {}
  virtual ~StateAccess() = default;
  StateAccess(const StateAccess&) = delete;
  StateAccess& operator=(const StateAccess&) = delete;

  // The state has those bytes.
  virtual absl::Status read(size_t array, uint64_t offset_bytes, std::span<std::byte> bytes) = 0;
  // As Engine::write_state.
  virtual absl::Status write(const StateSummary& summary, StateArrays arrays,
                             std::optional<uint64_t> offset_elements) = 0;

  // What this process stores of it.
  const StatePtr state;
};
using StateAccessPtr = std::shared_ptr<StateAccess>;

}  // namespace spillway::engine
