// What the engine knows of a tensor that this process stores.
#pragma once

#include <map>
#include <thread>

#include "core/block_cyclic.h"
#include "spillway/store.h"
#include "tier/device/device.h"
#include "tier/device/region.h"
#include "tier/host/scan.h"

namespace spillway::engine {

using tier::BufferPtr, tier::Operand, tier::Operands, tier::Piece, tier::Segment, tier::Tick;

// An update that has been started, and that others may have to wait for.
class PendingUpdate {
 public:
  virtual ~PendingUpdate() = default;

  // Moves it to the front of the queue, unless it has written every weight before `end_elements`.
  virtual void hurry(uint64_t end_elements) = 0;
  // Waits until it has written those, and adds that time to `stalls`.
  virtual absl::Status wait(uint64_t end_elements, Stalls& stalls) = 0;
};
using PendingUpdatePtr = std::shared_ptr<PendingUpdate>;

// See engine/train/state_log.h.
class StateLog;
using LogPtr = std::shared_ptr<StateLog>;

// A gradient's true values are `scale` times its fp32 `sum` if it has one, else times the tensor's
// `values`, and zeros if it has neither. Values beside a sum are a rounded copy for those who look.
struct Gradient {
  bool present = false;
  BufferPtr sum;
  float scale = 1;
  // The sum of the squares of the first so many values, before scaling. That is all of the values,
  // or a multiple of optim::kSumBlockElements.
  double squares = 0;
  uint64_t squared_elements = 0;
  // The values from here on are zeros that nobody has written.
  uint64_t written_elements = 0;
  // How many have been handed in since it was last cleared or used for an update.
  uint64_t added_elements = 0;
  // An error that has left the values half changed. It lasts until the gradient is cleared.
  absl::Status damage;
};

// How many leases are open. The writers are among them, except that a step counts as a host writer
// while it hands the update over.
struct LeaseCounts {
  int host = 0;
  int host_writers = 0;
  int device = 0;
  int device_writers = 0;
  int granted_device_writers = 0;  // those that have their memory
};

// A block of bf16 weights as the last step left them.
struct ReplacedWeights {
  BufferPtr values;
  // Once the write has ended, it has room of its own.
  std::unique_ptr<tier::Reservation> room;
};

// How the record of uses knows a tensor. Gradients come and go, so they are known by their weights.
struct UseKey {
  TensorId tensor;
  bool gradient = false;
};

class Tensor final : public tier::Original {
 public:
  // The log of a state that updates these weights. It outlives that state if it has their masters.
  struct Log {
    std::weak_ptr<StateLog> known;
    LogPtr kept;
  };

  // A gradient names its `weights`, and gets its buffer only when it gets its values.
  Tensor(tier::TensorStore& store, TensorId own_id, const TensorSpec& spec, TensorId weights)
      : Original(own_id, spec.role, spec.elements * size_of(spec.dtype),
                 std::make_shared<Name>(spec.name)),
        dtype(spec.dtype),
        elements(spec.elements),
        use_key(weights == TensorId::kNone ? UseKey{own_id} : UseKey{weights, true}),
        values(is_gradient() ? nullptr : store.make_buffer(role, bytes(), label)) {}

  std::optional<Source> open_for_upload(absl::FunctionRef<bool()> begin) override;
  // Work that is put off would not show in memory that a lease holds, so it has to pass this first.
  absl::Status check_unleased() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  absl::Status lock_and_check_unleased() const;
  // The host and the device have a copy each, and a write to one would not show in the other.
  absl::Status check_one_tier(Tier tier, Access access) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  absl::Status check_trainable() const;
  void note_change() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    ++changes;
    last_writer = std::this_thread::get_id();
  }

  const DType dtype;
  const uint64_t elements;
  const UseKey use_key;
  // How the whole is dealt out, if ranks share it. It is set before anyone else has the tensor.
  std::optional<BlockCyclic> sharding;

  // It is held across waits and scans.
  mutable Mutex mutex{LockLevel::kTensor};
  BufferPtr values ABSL_GUARDED_BY(mutex);
  // What makes masters of 16-bit weights. It is all zeros until `trained`.
  BufferPtr master ABSL_GUARDED_BY(mutex);
  bool trained ABSL_GUARDED_BY(mutex) = false;
  // See engine/train/masters.h. The key is a block's first element.
  std::map<uint64_t, ReplacedWeights> replaced ABSL_GUARDED_BY(mutex);
  std::vector<Log> logs ABSL_GUARDED_BY(mutex);
  // The states that may update it. Each counts as a writer of `values`.
  int states ABSL_GUARDED_BY(mutex) = 0;
  // How often one state has had to fold another's log.
  std::atomic<uint64_t> log_conflicts = 0;
  // Callers' writes, counted as they begin and as they end, so that a save can notice them.
  uint64_t changes ABSL_GUARDED_BY(mutex) = 0;
  std::thread::id last_writer ABSL_GUARDED_BY(mutex);
  Gradient gradient ABSL_GUARDED_BY(mutex);
  // The updates that write these weights or read this gradient, to be waited for in this order.
  std::vector<PendingUpdatePtr> updates ABSL_GUARDED_BY(mutex);
  LeaseCounts leases ABSL_GUARDED_BY(mutex);
  // The ends of device leases that wrote, while another such lease is still open.
  std::vector<tier::EventPtr> unsent_writes ABSL_GUARDED_BY(mutex);
};
using TensorPtr = std::shared_ptr<Tensor>;

// The elements of a range, or an error if they are not all among the tensor's `size`.
absl::StatusOr<Segment> check_range(const Tensor& tensor, uint64_t size, uint64_t offset_elements,
                                    uint64_t elements);
// Makes the tensors of a failed lease the subject of its message.
absl::Status with_names(const absl::Status& status, std::span<const TensorPtr> tensors);

}  // namespace spillway::engine
