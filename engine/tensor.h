// What the engine knows of a tensor and of a parameter's optimizer state.
#pragma once

#include <map>
#include <thread>

#include "core/mutex.h"
#include "core/spread.h"
#include "engine/pipeline.h"
#include "spillway/store.h"

namespace spillway::engine {

using BufferPtr = std::shared_ptr<tier::Buffer>;

// A gradient's true values are `scale` times its fp32 `sum` if it has one, else times its `values`,
// and zeros if it has neither. `values` beside a `sum` are a rounded copy for those who look.
struct Gradient {
  bool present = false;
  BufferPtr sum;
  float scale = 1;
  // Of the first so many values, before scaling. That is all of them, or whole blocks of the sum.
  double squares = 0;
  uint64_t squared_elements = 0;
  // The values from here on are zeros that nobody has written.
  uint64_t written_elements = 0;
  absl::Status damage;
};

// How many are open. The writers are among them, except that a step counts as a host writer while
// it hands the update over.
struct Leases {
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
  std::unique_ptr<tier::Announcement> room;
};

class Tensor {
 public:
  Tensor(TensorId own_id, const TensorSpec& spec, TensorId weights, NamePtr own_name,
         BufferPtr buffer)
      : id(own_id),
        dtype(spec.dtype),
        elements(spec.elements),
        role(spec.role),
        subject(weights == TensorId::kNone ? Subject{own_id} : Subject{weights, true}),
        label(std::move(own_name)),
        values(std::move(buffer)) {}

  uint64_t bytes() const { return elements * size_of(dtype); }
  bool is_gradient() const { return role == Role::kGradient; }
  std::string name() const { return label->get(); }
  void note_change() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    ++changes;
    last_writer = std::this_thread::get_id();
  }

  const TensorId id;
  const DType dtype;
  const uint64_t elements;
  const Role role;
  const Subject subject;
  const NamePtr label;
  // If it is this rank's share of a larger one. It is set before its id is given out.
  std::optional<Spread> spread;

  // Held across waits and sweeps. Nothing else is locked before it, and never two at once.
  Mutex mutex;
  BufferPtr values ABSL_GUARDED_BY(mutex);
  // What makes masters of 16-bit weights. It is all zeros until `trained`.
  BufferPtr master ABSL_GUARDED_BY(mutex);
  bool trained ABSL_GUARDED_BY(mutex) = false;
  // See engine/masters.h. The key is a block's first element.
  std::map<uint64_t, ReplacedWeights> replaced ABSL_GUARDED_BY(mutex);
  // Callers' writes, counted as they begin and as they end, so that a save can tell of them.
  uint64_t changes ABSL_GUARDED_BY(mutex) = 0;
  std::thread::id last_writer ABSL_GUARDED_BY(mutex);
  Gradient gradient ABSL_GUARDED_BY(mutex);
  // Updates that write these weights, or read this gradient.
  std::vector<Ticket> updates ABSL_GUARDED_BY(mutex);
  Leases leases ABSL_GUARDED_BY(mutex);
  // The ends of device leases that wrote, while another such lease is still open.
  std::vector<tier::EventPtr> unsent_writes ABSL_GUARDED_BY(mutex);
};

// Only steps and checkpoints use it, one at a time.
struct State {
  NamePtr label;
  uint64_t elements = 0;
  std::optional<Spread> spread;  // as for a tensor
  uint64_t seed = 0;             // its number among the engine's states, which no placement changes
  std::array<Stream, 2> moments;
  BufferPtr v_max;
  uint64_t steps = 0;
  uint64_t skipped_in_a_row = 0;
  Ticket update;
  // The buffers of its gradient, for which room is reserved.
  std::array<std::unique_ptr<tier::Announcement>, 2> gradient_room;
};

}  // namespace spillway::engine
