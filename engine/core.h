// The parts behind a Store or an Engine.
#pragma once

#include "core/threads.h"
#include "engine/registry.h"
#include "engine/stall_log.h"
#include "spillway/engine.h"

namespace spillway::engine {

struct DeviceTier;
class TraceFile;

// Safe from several threads.
class Core {
 public:
  static absl::StatusOr<std::shared_ptr<Core>> create(const Settings& settings,
                                                      const tier::Seams& seams = {});
  explicit Core(std::unique_ptr<tier::TensorStore> tensor_store);
  ~Core();

  StateFormat state_format() const { return store->settings().config.state; }
  bool forked() const { return fork_watch_.in_child(); }
  // Why no call can succeed any more, if so. `add` and `find` check it.
  absl::Status health() const;

  // Whatever steps, scales, plans, saves or loads holds this throughout, before any other lock. A
  // plan may be waiting for the very thread that asks, so then that thread is refused.
  using Turn = std::unique_lock<std::recursive_mutex>;
  absl::StatusOr<Turn> take_turn();

  // Lets the updates go on that an error has stopped. If the spill drive takes no more writes, they
  // go to `folder` from now on.
  absl::Status rescue(const std::filesystem::path& folder);

  // In tuning.cc.
  Config config() const;
  absl::Status set_budgets(const Budgets& budgets);
  absl::Status set_lowest_tier(Tensor& tensor, Tier tier);

  absl::Status use_device(int index);
  // Null without one.
  DeviceTier* device() const { return device_; }
  absl::StatusOr<DeviceTier*> require_device() const;
  // Makes an error of the device final, and returns it with the tensor and the budget named.
  absl::Status fail_device(const Tensor& tensor, const absl::Status& status);
  // Before the host's copy of a tensor changes.
  void invalidate_replica(Tensor& tensor) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

  // A gradient names its `weights`.
  absl::StatusOr<TensorId> add(const TensorSpec& spec, TensorId weights = TensorId::kNone);
  absl::StatusOr<std::shared_ptr<Tensor>> find(TensorId id) const;
  // Also waits until the host has what was written or handed in on the device.
  absl::StatusOr<std::shared_ptr<Tensor>> find_on_host(TensorId id);
  absl::StatusOr<std::shared_ptr<State>> find(StateId id) const;
  // Returns what it removed, or null.
  std::shared_ptr<Tensor> remove(TensorId id);

  // Keeps room for the copy that is made of bf16 weights of this size before they are written.
  void announce_copy(uint64_t bytes);

  // These charge their waits to the tensor, and name it in errors.
  absl::Status await_downloads(Tensor& tensor) ABSL_LOCKS_EXCLUDED(tensor.mutex);
  absl::Status await_updates(Tensor& tensor, uint64_t end_elements = Range::kToEnd)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  absl::Status sweep(const Tensor& tensor, const Streams& streams, Segment range, Visit visit,
                     const Manner& manner = {});
  void charge(const Tensor& tensor, const Stalls& stall);
  void charge(const std::string& name, Role role, const Stalls& stall);
  void count_step(bool skipped);
  // Null if there is none.
  TraceLog* trace() const { return store->trace().get(); }
  // The tensor's values, in a sweep that does not count as a use.
  Stream stream_of(Tensor& tensor, Access access) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

  MemoryReport memory_report() const;
  // Ends the message of a budget error with the memory report. Each public function does that once.
  absl::Status with_report(const absl::Status& status) const;
  template <typename T>
  absl::StatusOr<T> with_report(absl::StatusOr<T> result) const {
    return result.ok() ? std::move(result) : with_report(result.status());
  }

  // In order of dependence, since they are destroyed in reverse.
  const std::unique_ptr<tier::TensorStore> store;
  Prefetcher prefetcher;
  Pipeline pipeline;
  StallLog stall_log;
  Mutex step_mutex;
  std::atomic<bool> rehearsing = false;  // steps change nothing
  std::atomic<std::thread::id> rehearsing_thread;
  // A rehearsed step sets it, if it is empty, before its updates start and with the disk idle.
  std::optional<Stats> stats_before_update ABSL_GUARDED_BY(step_mutex);
  std::atomic<uint64_t> steps = 0;
  std::atomic<uint64_t> skipped_steps = 0;
  Registry registry;

 private:
  const ForkWatch fork_watch_;
  std::recursive_mutex turn_;
  Mutex copy_mutex_;
  uint64_t copy_bytes_ ABSL_GUARDED_BY(copy_mutex_) = 0;
  std::optional<tier::Announcement> copy_room_ ABSL_GUARDED_BY(copy_mutex_);

  std::unique_ptr<TraceFile> trace_file_;

  // Held while a budget changes or the device is opened.
  mutable Mutex tiers_mutex_;
  Config config_ ABSL_GUARDED_BY(tiers_mutex_);  // but for its thresholds
  std::unique_ptr<DeviceTier> owned_device_ ABSL_GUARDED_BY(tiers_mutex_);
  std::atomic<DeviceTier*> device_ = nullptr;
};

// The way into an Engine for the code around it.
struct Inside {
  static Core& core(const Engine& engine) { return *engine.core_; }
  static Ranks* ranks(const Engine& engine) { return engine.ranks_.get(); }
  static Engine engine_on(std::shared_ptr<Core> core, std::shared_ptr<Ranks> ranks = {}) {
    return {std::move(core), std::move(ranks)};
  }
};

// The elements of a range, or an error if they are not all among the tensor's `size`.
absl::StatusOr<Segment> check_range(const Tensor& tensor, uint64_t size, uint64_t offset_elements,
                                    uint64_t elements);
inline absl::StatusOr<Segment> check_range(const Tensor& tensor, uint64_t offset_elements,
                                           uint64_t elements) {
  return check_range(tensor, tensor.elements, offset_elements, elements);
}
// Work that is put off would not show in memory that a lease holds.
absl::Status check_unleased(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
inline absl::Status lock_and_check_unleased(Tensor& tensor) {
  const MutexLock lock(tensor.mutex);
  return check_unleased(tensor);
}
absl::StatusOr<uint64_t> elements_in(const Tensor& tensor, size_t bytes);
absl::StatusOr<Segment> range_of(const Tensor& tensor, uint64_t offset_elements, size_t bytes);

}  // namespace spillway::engine
