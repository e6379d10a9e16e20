#include "engine/train/pipeline.h"

#include <algorithm>
#include <ranges>

#include "core/status.h"
#include "core/stopwatch.h"
#include "core/telemetry/trace.h"

namespace spillway::engine {

// How much of an update is left. The pipeline's mutex guards it.
class Pipeline::Progress final : public PendingUpdate {
 public:
  explicit Progress(Pipeline& pipeline) : pipeline_(pipeline) {}

  void hurry(uint64_t end_elements) override {
    const MutexLock lock(pipeline_.mutex_);
    if (!is_past(end_elements)) pipeline_.hurry(*this);
  }
  absl::Status wait(uint64_t end_elements, Stalls& stalls) override {
    const MutexLock lock(pipeline_.mutex_);
    return pipeline_.wait_until(
        [&] { return is_past(end_elements); },
        end_elements == Range::kToEnd ? pipeline_.update_done_ : pipeline_.task_done_, stalls);
  }

  size_t tasks_queued = 0;
  // Where in the weights each of the unfinished tasks begins.
  absl::btree_set<uint64_t> unfinished;

 private:
  bool is_past(uint64_t end_elements) const {
    return unfinished.empty() || *unfinished.begin() >= end_elements;
  }

  Pipeline& pipeline_;
};

Pipeline::Pipeline(tier::TensorStore& store, Logs& logs, Health& health)
    : store_(store), logs_(logs), health_(health), watch_(health, [this] {
        const MutexLock lock(mutex_);
        update_done_.notify_all();
        task_done_.notify_all();
      }) {}

Pipeline::~Pipeline() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

absl::Status Pipeline::start_workers() {
  const MutexLock lock(mutex_);
  for (auto worker = static_cast<int>(workers_.size()); worker < store_.settings().threads;
       ++worker) {
    auto thread = try_start_thread("spillway-update", [this, worker] { work(worker); });
    if (!thread.ok()) return workers_.empty() ? thread.status() : absl::OkStatus();
    workers_.push_back(*std::move(thread));
  }
  return absl::OkStatus();
}

std::vector<PendingUpdatePtr> Pipeline::submit(std::vector<Update> updates) {
  // A gradient that outlives its update is kept only in case somebody looks at it.
  const auto retire = [&store = store_](const Update* update) {
    const BufferPtr& gradient = update->pass.target.operands[UpdateTarget::kGradient].buffer;
    if (gradient.use_count() > 1) store.expect(tier::whole(gradient), tier::kNever);
    delete update;
  };

  std::vector<PendingUpdatePtr> pending;
  // Patches share chunks, each of which is due when its first one is.
  for (const Update& update : updates | std::views::reverse) {
    for (const StoredPatch& patch : update.patches) patch.expect(update.due);
  }
  const MutexLock lock(mutex_);
  for (Update& given : updates) {
    std::vector<StoredPatch> patches = std::exchange(given.patches, {});
    const std::shared_ptr<const Update> update(new Update(std::move(given)), retire);
    const auto progress = std::make_shared<Progress>(*this);
    pending.push_back(progress);
    const UpdateTarget& target = update->pass.target;
    for (uint64_t at = 0; at < target.elements; at = queue_.back().segment.end) {
      const uint64_t first_weight = target.operands[UpdateTarget::kWeights].offset_elements + at;
      progress->unfinished.insert(first_weight);
      const size_t index = progress->tasks_queued++;
      queue_.push_back(
          {update, progress, tier::segment_at(store_, target.operands, at, target.elements),
           first_weight, index < patches.size() ? std::move(patches[index]) : StoredPatch()});
    }
  }
  spilling_ = store_.spilling();
  has_work_.notify_all();
  return pending;
}

// The first so many workers take tasks. One core is left for the thread that feeds the drive,
// unless the drive is ahead.
int Pipeline::active_workers() const {
  const Settings& settings = store_.settings();
  return !spilling_ || drive_keeps_up_ ? settings.threads : settings.threads_while_spilling;
}

void Pipeline::work(int worker) {
  while (std::optional<Task> task = take(worker)) {
    Stalls unseen;  // nobody is held up by these until they wait for the update
    const absl::Status status = run(*task, unseen);
    // The gradient is freed before anyone hears that the update is done.
    status.ok() ? task->update.reset() : health_.suspend(status);

    const MutexLock lock(mutex_);
    --tasks_in_hand_;
    task_done_.notify_all();
    if (!status.ok()) {
      ++task->progress->tasks_queued;
      queue_.push_front(*std::move(task));
      window_.clear();
      continue;
    }
    drive_keeps_up_ = unseen.seconds() == 0;
    if (spilling_ && active_workers() > store_.settings().threads_while_spilling)
      has_work_.notify_one();
    task->progress->unfinished.erase(task->first_weight);
    if (task->progress->unfinished.empty()) update_done_.notify_all();
  }
}

std::optional<Pipeline::Task> Pipeline::take(int worker) {
  const MutexLock lock(mutex_);
  while (!stopping_ && (queue_.empty() || worker >= active_workers() || !health_.status().ok()))
    has_work_.wait(mutex_);
  if (stopping_) return std::nullopt;
  window_.fill(store_.read_ahead_bytes(), [this](size_t ahead) { return fetch(ahead); });
  window_.pop();
  Task task = std::move(queue_.front());
  queue_.pop_front();
  --task.progress->tasks_queued;
  ++tasks_in_hand_;
  return task;
}

// What is in memory already counts for little, so the drive works while that is updated.
std::optional<uint64_t> Pipeline::fetch(size_t ahead) {
  if (ahead == queue_.size()) return std::nullopt;
  const Task& task = queue_[ahead];
  const Operands operands = task.update->operands_for(task.segment, static_cast<bool>(task.patch));
  const Tick due = std::min(task.update->due, store_.now() + 1);
  return std::max(
      tier::prefetch_segment(store_, operands, task.segment, due) + task.patch.prefetch(due),
      tier::bytes_of(operands, task.segment) / 16);
}

absl::Status Pipeline::run(Task& task, Stalls& stalls) {
  const Update& update = *task.update;
  Replay pass = update.pass;
  std::vector<std::byte> patch;
  // Without its patch, the task reads the state as any other does.
  if (std::exchange(task.patch, {}).read(patch, stalls).ok()) pass.patch = patch;
  // Weights that are used in tiles are due one after another.
  pass.target.operands[UpdateTarget::kWeights].next_use = std::max(update.due, store_.now() + 1);
  std::optional<StateLog::Turn> turn;
  if (update.log) turn.emplace(*update.log, pass, task.segment);
  const double cpu_seconds = turn ? thread_cpu_seconds() : 0;

  std::optional<TraceSpan> span;  // from when the state has arrived
  const auto visit = [&](const Piece& piece) {
    if (!span) span.emplace("update", update.name, store_.trace().get());
    pass.run(piece);
  };
  absl::Status status = tier::visit_segment(store_, pass.target.operands, task.segment, stalls,
                                            visit, {.makes_checksums = true});
  if (!status.ok()) return annotate(status, "the update of " + update.name + " failed");
  if (!turn) return status;
  turn->commit();
  if (pass.patch.empty()) {
    logs_.note_passes(task.segment.size() * (pass.entries.size() + 1),
                      thread_cpu_seconds() - cpu_seconds);
  }
  return status;
}

// Its tasks that have been fetched go first, and the rest are fetched next.
void Pipeline::hurry(const Progress& progress) {
  const auto is_own = [&](const Task& task) { return task.progress.get() == &progress; };
  if (progress.tasks_queued == 0 || is_own(queue_.front())) return;
  const auto unfetched = queue_.begin() + static_cast<ptrdiff_t>(window_.size());
  const auto others = std::stable_partition(queue_.begin(), unfetched, is_own);
  const auto first = std::find_if(unfetched, queue_.end(), is_own);
  if (others - queue_.begin() < static_cast<ptrdiff_t>(progress.tasks_queued))
    std::rotate(unfetched, first, std::find_if_not(first, queue_.end(), is_own));
}

absl::Status Pipeline::wait_for_all(Stalls& stalls) {
  const MutexLock lock(mutex_);
  return wait_until(
      [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return queue_.empty() && tasks_in_hand_ == 0; },
      update_done_, stalls);
}

void Pipeline::wait_while_busy(double seconds) {
  const auto deadline =
      std::chrono::steady_clock::now() +
      std::chrono::duration_cast<std::chrono::nanoseconds>(std::chrono::duration<double>(seconds));
  const MutexLock lock(mutex_);
  while ((!queue_.empty() || tasks_in_hand_ > 0) && health_.status().ok() &&
         update_done_.wait_until(mutex_, deadline)) {
  }
}

absl::Status Pipeline::wait_until(absl::FunctionRef<bool()> done, CondVar& signal, Stalls& stalls) {
  if (!done()) {
    const Stopwatch waited;
    while (!done() && health_.status().ok()) signal.wait(mutex_);
    stalls.update_seconds += waited.seconds();
  }
  return health_.status();
}

absl::Status Pipeline::resume(absl::FunctionRef<absl::Status()> mend) {
  const MutexLock lock(mutex_);
  while (!health_.status().ok() && tasks_in_hand_ > 0) task_done_.wait(mutex_);
  SPILLWAY_RETURN_IF_ERROR(health_.final_error());
  SPILLWAY_RETURN_IF_ERROR(mend());
  health_.resume();
  has_work_.notify_all();
  return absl::OkStatus();
}

}  // namespace spillway::engine
