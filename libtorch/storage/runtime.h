// What an Offload shares with its tensors, and how the engine's words become LibTorch's.
#pragma once

#include <absl/container/flat_hash_set.h>
#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>

#include <set>

#include "core/status.h"
#include "core/threads.h"
#include "libtorch/storage/activations.h"
#include "libtorch/storage/graph_watch.h"
#include "libtorch/storage/step_scope.h"
#include "spillway/engine.h"

namespace spillway::libtorch {

class Trainer;

// They are fixed for a run, since they decide the order of sums.
struct TileSizes {
  uint64_t tile_bytes = 0;
  uint64_t tiled_above_bytes = 0;
  // A result this large goes straight into the store.
  uint64_t stored_above_bytes = 0;
};

struct Runtime : std::enable_shared_from_this<Runtime> {
  static std::shared_ptr<Runtime> create(Engine engine);
  // Those that are alive.
  static std::vector<std::shared_ptr<Runtime>> all();
  // The one that this thread made, or whose tensor it used, last. Null if that is gone.
  static std::shared_ptr<Runtime> last_used();
  static const std::string& last_used_tensor();

  explicit Runtime(Engine made);
  void note_use(const std::string& tensor_name);
  const TileSizes& tiles(c10::Device device) const {
    return device.is_cpu() ? host_tiles : device_tiles;
  }
  // The engine's GPU, or the CPU while it has none.
  c10::Device device() const {
    return device_index < 0 ? c10::kCPU : c10::Device(c10::kCUDA, device_index);
  }
  // Once the engine has its device.
  void size_device_tiles();
  uint64_t least_of_ranks(uint64_t own);
  // Whatever steps, moves tensors into the store, plans, saves or loads holds this throughout.
  // Nobody may ask for it with Python's lock held. A plan may be waiting for the very thread that
  // asks, so then that thread is refused. So is a micro-batch, whose caller has it, and a thread
  // that an optimizer's step seems to be waiting for.
  struct Turn {
    StepScope::Busy busy;
    StepScope::Pause pause;
    std::unique_lock<std::recursive_timed_mutex> lock;
  };
  Turn take_turn();
  // Adds what only LibTorch's side knows.
  void complete(MemoryReport& report) const;

  Engine engine;
  const Config config = engine.config();  // as it was at the start
  // Ranks write shared tensors together, so these sizes are the least of any.
  const uint64_t chunk_bytes = least_of_ranks(engine.stats().chunk_bytes);
  TileSizes host_tiles;
  TileSizes device_tiles;                           // set before `device_index`
  std::atomic<c10::DeviceIndex> device_index = -1;  // once the engine has a device
  std::atomic<bool> planning = false;
  std::atomic<std::thread::id> planning_thread;
  std::atomic<bool> has_run_backward = false;   // on shared weights
  std::atomic<bool> has_new_gradients = false;  // since an optimizer last stepped with its own code
  StepScope::IdleSince step_idle_since = StepScope::kNotIdle;
  std::atomic<bool> has_had_trainer = false;
  std::atomic<bool> has_announced_own_step = false;
  Activations activations{*this};
  GraphWatch graphs;
  // What libtorch/interleave/ keeps between calls. It belongs to whoever has the turn.
  std::shared_ptr<void> interleaving;

  mutable Mutex mutex{LockLevel::kRuntime};
  absl::flat_hash_set<Trainer*> trainers ABSL_GUARDED_BY(mutex);

 private:
  const ForkWatch fork_watch_;
  std::recursive_timed_mutex turn_;
  std::atomic<uint64_t> uses_ = 0;
};

// The turns of all those, taken in an order that is the same for every thread.
class Turns {
 public:
  explicit Turns(std::set<std::shared_ptr<Runtime>> runtimes) : runtimes_(std::move(runtimes)) {
    for (const auto& runtime : runtimes_) turns_.push_back(runtime->take_turn());
  }

 private:
  std::set<std::shared_ptr<Runtime>> runtimes_;
  std::vector<Runtime::Turn> turns_;
};

// A budget that is too small throws c10::OutOfMemoryError, and anything else c10::Error.
[[noreturn]] void throw_error(const absl::Status& status);
inline void check(const absl::Status& status) {
  if (!status.ok()) throw_error(status);
}

template <typename T>
T check(absl::StatusOr<T> result) {
  check(result.status());
  return *std::move(result);
}

// The message of an error, without the "spillway: " that `check` puts in front.
std::string message_of(const c10::Error& error);

// kByte for whatever cannot be trained.
inline DType dtype_of(c10::ScalarType type) {
  switch (type) {
    case c10::kFloat:
      return DType::kFloat32;
    case c10::kBFloat16:
      return DType::kBFloat16;
    case c10::kHalf:
      return DType::kFloat16;
    default:
      return DType::kByte;
  }
}

inline c10::ScalarType type_of(DType dtype) {
  return dtype == DType::kFloat32    ? c10::kFloat
         : dtype == DType::kBFloat16 ? c10::kBFloat16
         : dtype == DType::kFloat16  ? c10::kHalf
                                     : c10::kByte;
}

}  // namespace spillway::libtorch
