#include "engine/pipeline.h"

#include <algorithm>

#include "core/status.h"
#include "core/stopwatch.h"
#include "core/threads.h"
#include "core/trace.h"

namespace spillway::engine {

Pipeline::Pipeline(tier::TensorStore& store, const Prefetcher& prefetcher)
    : store_(store), prefetcher_(prefetcher) {}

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
    auto thread = try_start_thread("spillway-adam", [this, worker] { work(worker); });
    if (!thread.ok()) return workers_.empty() ? thread.status() : absl::OkStatus();
    workers_.push_back(*std::move(thread));
  }
  return absl::OkStatus();
}

std::vector<Ticket> Pipeline::submit(std::vector<Update> updates) {
  // A gradient that outlives its update is kept only in case somebody looks at it.
  const auto retire = [&store = store_](const Update* update) {
    const auto& gradient = update->streams[Update::kGradient].buffer;
    if (gradient.use_count() > 1) store.expect(tier::whole(gradient), tier::kNever);
    delete update;
  };

  std::vector<Ticket> tickets(updates.size());
  const MutexLock lock(mutex_);
  for (size_t i = 0; i < updates.size(); ++i) {
    const std::shared_ptr<const Update> update(new Update(std::move(updates[i])), retire);
    const Ticket ticket = tickets[i] = std::make_shared<Progress>();
    for (uint64_t at = 0; at < update->elements; at = waiting_.back().segment.end) {
      const uint64_t first_weight = update->streams[Update::kWeights].offset_elements + at;
      ticket->unfinished.insert(first_weight);
      waiting_.push_back({update, ticket, segment_at(store_, update->streams, at, update->elements),
                          first_weight});
      ++ticket->segments_queued;
      ++segments_left_;
    }
  }
  spilling_ = store_.spilling();
  has_work_.notify_all();
  return tickets;
}

// The first so many take tasks. One core is left for the thread that feeds the drive, unless the
// drive is ahead.
int Pipeline::active_workers() const {
  const Settings& settings = store_.settings();
  const bool all = !spilling_ || drive_keeps_up_;
  return all ? settings.threads : settings.threads_while_spilling;
}

void Pipeline::work(int worker) {
  while (std::optional<Task> task = take(worker)) {
    Stalls unseen;  // nobody is held up by these until they wait for the update
    if (absl::Status status = run(*task, unseen); !status.ok()) {
      put_back(*std::move(task), std::move(status));
      continue;
    }
    task->update.reset();  // frees the gradient before anyone hears that the update is done

    const MutexLock lock(mutex_);
    --segments_left_;
    drive_keeps_up_ = unseen.seconds() == 0;
    if (spilling_ && active_workers() > store_.settings().threads_while_spilling)
      has_work_.notify_one();
    task->ticket->unfinished.erase(task->first_weight);
    advanced_.notify_all();
    if (task->ticket->unfinished.empty()) progressed_.notify_all();
  }
}

std::optional<Pipeline::Task> Pipeline::take(int worker) {
  const MutexLock lock(mutex_);
  while (!stopping_ &&
         (failed_ || worker >= active_workers() || (waiting_.empty() && fetched_.empty()))) {
    has_work_.wait(mutex_);
  }
  if (stopping_) return std::nullopt;
  read_ahead();
  Task task = std::move(fetched_.front());
  fetched_.pop_front();
  fetched_bytes_ -= task.window_bytes;
  --task.ticket->segments_queued;
  return task;
}

void Pipeline::put_back(Task task, absl::Status cause) {
  const MutexLock lock(mutex_);
  ++task.ticket->segments_queued;
  fetched_bytes_ += task.window_bytes;
  fetched_.push_front(std::move(task));
  failure_.Update(std::move(cause));
  failed_ = true;
  advanced_.notify_all();
  progressed_.notify_all();
}

absl::Status Pipeline::resume(absl::FunctionRef<absl::Status()> mend) {
  const MutexLock lock(mutex_);
  while (failed_ && segments_left_ > waiting_.size() + fetched_.size()) advanced_.wait(mutex_);
  if (final_) return failure_;
  SPILLWAY_RETURN_IF_ERROR(mend());
  failure_ = absl::OkStatus();
  failed_ = false;
  has_work_.notify_all();
  return absl::OkStatus();
}

// What is in memory already counts for little, so the drive works while that is updated.
void Pipeline::read_ahead() {
  const uint64_t depth_bytes = prefetcher_.depth_bytes();
  while (!waiting_.empty() && (fetched_.empty() || fetched_bytes_ < depth_bytes)) {
    Task& task = fetched_.emplace_back(std::move(waiting_.front()));
    waiting_.pop_front();
    if (depth_bytes == 0) return;
    const Streams& streams = task.update->streams;
    const Tick due = std::min(task.update->due, prefetcher_.now() + 1);
    task.window_bytes = std::max(prefetch_segment(store_, streams, task.segment, due),
                                 bytes_of(streams, task.segment) / 16);
    fetched_bytes_ += task.window_bytes;
  }
}

absl::Status Pipeline::run(const Task& task, Stalls& stalls) {
  const Update& update = *task.update;
  std::optional<TraceSpan> span;  // from when the state has arrived
  Streams streams = update.streams;
  // Weights that are used in tiles are due one after another.
  streams[Update::kWeights].next_use = std::max(update.due, prefetcher_.now() + 1);
  const absl::Status status =
      visit_segment(store_, streams, task.segment, stalls,
                    [&](const Piece& piece) {
                      if (!span) span.emplace("update", update.name, store_.trace().get());
                      update.apply(piece);
                    },
                    {.seal = true});
  return status.ok() ? status : annotate(status, "the update of " + update.name + " failed");
}

absl::Status Pipeline::wait(const Ticket& ticket, Stalls& stalls, uint64_t end_elements) {
  const MutexLock lock(mutex_);
  if (!ticket->is_past(end_elements)) hurry(ticket);
  return wait_until([&] { return ticket->is_past(end_elements); },
                    end_elements == Range::kToEnd ? progressed_ : advanced_, stalls);
}

// Its tasks that were fetched go first, and the rest are fetched next.
void Pipeline::hurry(const Ticket& ticket) {
  if (ticket->segments_queued == 0 || (!fetched_.empty() && fetched_.front().ticket == ticket))
    return;
  const auto own = [&](const Task& task) { return task.ticket == ticket; };
  const auto others = std::stable_partition(fetched_.begin(), fetched_.end(), own);
  const ptrdiff_t unfetched =
      static_cast<ptrdiff_t>(ticket->segments_queued) - (others - fetched_.begin());
  if (unfetched == 0) return;
  // An update's waiting tasks are adjacent.
  const auto first = std::ranges::find_if(waiting_, own);
  std::rotate(waiting_.begin(), first, first + unfetched);
}

absl::Status Pipeline::wait_until_past(const Ticket& ticket, uint64_t end_elements) {
  const MutexLock lock(mutex_);
  Stalls unseen;
  return wait_until([&] { return ticket->is_past(end_elements); }, advanced_, unseen);
}

absl::Status Pipeline::wait_for_all(Stalls& stalls) {
  const MutexLock lock(mutex_);
  return wait_until([this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return segments_left_ == 0; },
                    progressed_, stalls);
}

absl::Status Pipeline::wait_until(absl::FunctionRef<bool()> done, CondVar& signal, Stalls& stalls) {
  if (!done()) {
    const Stopwatch waited;
    while (!done() && !failed_) signal.wait(mutex_);
    stalls.update_seconds += waited.seconds();
  }
  return failure_;
}

void Pipeline::fail(absl::Status status) {
  if (status.ok()) return;
  const MutexLock lock(mutex_);
  if (!std::exchange(final_, true)) failure_ = std::move(status);
  failed_ = true;
  advanced_.notify_all();
  progressed_.notify_all();
}

absl::Status Pipeline::failure() const {
  if (!failed_) return absl::OkStatus();
  const MutexLock lock(mutex_);
  return failure_;
}

}  // namespace spillway::engine
