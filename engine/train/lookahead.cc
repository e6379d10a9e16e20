#include "engine/train/lookahead.h"

#include <algorithm>

#include "core/telemetry/trace.h"
#include "optim/patch.h"

namespace spillway::engine {
namespace {

// After this many wrong guesses in a row a state rests, for twice as long after each further one.
constexpr int kMissesBeforeRest = 3;
constexpr int kMostDoublings = 5;
// Nobody says when the drive has room again, so a worker looks this often.
constexpr std::chrono::milliseconds kTimeBetweenLooks(1);

// A patch is paid for by the memory that its gradient leaves, so it may be about as large as the
// weights. A gradient that shares a chunk leaves none.
uint64_t most_patch_bytes(uint64_t elements, DType weight_dtype, bool packed) {
  constexpr uint64_t kHeaderBytes = 64;
  return elements * size_of(weight_dtype) / (packed ? 4 : 1) + elements / 4 + kHeaderBytes;
}

}  // namespace

// What is known and guessed about the next update of one state. The lookahead's mutex guards it,
// and `guess`, `preview` and `packed` stay as they are while a task is in hand.
struct Lookahead::Draft {
  const std::weak_ptr<StateLog> log;
  const std::string name;
  Guesser guesser;
  std::optional<optim::UpdateGuess> guess;
  int misses = 0;
  uint64_t rests_until = 0;

  // Of the gradient that was offered last, or else of that at the last step.
  TensorId gradient = TensorId::kNone;
  uint64_t elements = 0;
  uint64_t added_elements = 0;

  StateLog::Preview preview;
  bool packed = false;
  // Whether its gradient has been offered, and has not changed since.
  bool open = false;
  // Since the last step: whether any piece was worked out, and whether a patch was too large to
  // keep.
  bool worked = false;
  bool too_large = false;
  size_t next_piece = 0;
  int tasks_in_hand = 0;
  std::vector<StoredPatch> patches;  // by piece
};

Lookahead::Lookahead(tier::TensorStore& store, const tier::OptionalDevice& device,
                     const Schedule& schedule, const Logs& logs)
    : store_(store),
      device_(device),
      schedule_(schedule),
      logs_(logs),
      wanted_(store.settings().config.update_ahead),
      spare_cores_(store.settings().cpus) {}

Lookahead::~Lookahead() {
  std::vector<std::thread> workers;
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    workers.swap(workers_);
  }
  has_work_.notify_all();
  for (std::thread& worker : workers) worker.join();
}

// Gradients may come and go, and a new one is then known by its size. A wrong match costs only
// time.
Lookahead::DraftPtr Lookahead::draft_for(const Tensor& gradient) const {
  const auto found = drafts_.find(gradient.use_key.tensor);
  if (found == drafts_.end()) return nullptr;
  DraftPtr alike;
  for (const DraftPtr& draft : found->second) {
    if (draft->gradient == gradient.id) return draft;
    if (draft->elements == gradient.elements && (!alike || !draft->open)) alike = draft;
  }
  return alike;
}

void Lookahead::offer(const Tensor& gradient, const Operand& values) {
  const MutexLock lock(mutex_);
  const DraftPtr draft = draft_for(gradient);
  if (!draft || !patches_ || gradient.gradient.added_elements != draft->added_elements) return;
  spare_cores_.note(age_.seconds(), process_cpu_seconds());
  discard(*draft);
  const LogPtr log = draft->log.lock();
  if (!log || !draft->guess || active_workers_ == 0 || full_) return;
  draft->gradient = gradient.id;
  draft->preview.gradient = values.buffer;
  draft->preview.gradient_bytes = values.element_bytes;
  draft->preview.weights_due = values.next_use;
  draft->packed = values.buffer && values.buffer->packed();
  draft->open = true;
  draft->next_piece = 0;
  draft->patches.resize(log->pieces());
  stack_.push_back(draft);
  has_work_.notify_all();
}

void Lookahead::withdraw(const Tensor& gradient) {
  const MutexLock lock(mutex_);
  const auto found = drafts_.find(gradient.use_key.tensor);
  if (found == drafts_.end()) return;
  // The map may change while a worker is waited for.
  const absl::InlinedVector<DraftPtr, 1> drafts(found->second.begin(), found->second.end());
  for (const DraftPtr& draft : drafts) {
    if (draft->gradient == gradient.id) discard(*draft);
  }
}

void Lookahead::discard(Draft& draft) {
  if (!close(draft).empty()) full_ = false;
}

std::vector<StoredPatch> Lookahead::close(Draft& draft) {
  // Another thread may open it again during the wait.
  while (draft.open || draft.tasks_in_hand > 0) {
    draft.open = false;
    std::erase_if(stack_, [&](const DraftPtr& each) { return each.get() == &draft; });
    std::erase_if(fetched_, [&](const Task& task) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      if (task.draft.get() == &draft) fetched_bytes_ = minus_or_zero(fetched_bytes_, task.bytes);
      return task.draft.get() == &draft;
    });
    task_done_.notify_all();
    if (draft.tasks_in_hand > 0) task_done_.wait(mutex_);
  }
  return std::exchange(draft.patches, {});
}

void Lookahead::clear_queue() {
  stack_.clear();
  fetched_.clear();
  fetched_bytes_ = 0;
  task_done_.notify_all();
}

void Lookahead::begin_step() {
  std::shared_ptr<PatchStore> patches = logs_.patches();
  const MutexLock lock(mutex_);
  clear_queue();
  spare_cores_.end();
  patches_.swap(patches);
  full_ = false;
  const int most = store_.settings().threads_while_spilling;
  // Backward on a device hardly slows down for the lack of a core.
  active_workers_ =
      wanted_ ? most : std::clamp(spare_cores_.count(), device_.get() != nullptr ? 1 : 0, most);
  for (auto worker = static_cast<int>(workers_.size()); patches_ && worker < most; ++worker) {
    auto thread = try_start_thread("spillway-ahead", [this, worker] { work(worker); });
    if (!thread.ok()) break;
    workers_.push_back(*std::move(thread));
  }
  active_workers_ = std::min(active_workers_, static_cast<int>(workers_.size()));
}

void Lookahead::take(Update& update, const Tensor& gradient, uint64_t added_elements,
                     const optim::UpdateInputs& next) {
  const LogPtr& log = update.log;
  if (!log || wanted_ == false) return;
  const MutexLock lock(mutex_);
  std::vector<DraftPtr>& of_weights = drafts_[gradient.use_key.tensor];
  const auto found =
      std::ranges::find(of_weights, log, [](const DraftPtr& each) { return each->log.lock(); });
  const DraftPtr kept =
      found != of_weights.end()
          ? *found
          : of_weights.emplace_back(std::make_shared<Draft>(Draft{log, update.name}));
  Draft& draft = *kept;

  const bool was_open = draft.open;
  std::vector<StoredPatch> patches = close(draft);
  const UpdateTarget& target = update.pass.target;
  const bool right =
      was_open && draft.guess->covers(*update.pass.current) &&
      draft.preview.folds == log->folds() &&
      draft.preview.gradient.lock() == target.operands[UpdateTarget::kGradient].buffer;
  if (right) update.patches = std::move(patches);
  if (std::exchange(draft.worked, false)) {
    guessed_wrong_ |= !right;
    draft.misses = right && !draft.too_large ? 0 : draft.misses + 1;
    if (!wanted_ && draft.misses >= kMissesBeforeRest)
      draft.rests_until =
          next.step + (1 << std::min(draft.misses - kMissesBeforeRest, kMostDoublings));
  }

  draft.too_large = false;
  draft.gradient = gradient.id;
  draft.elements = gradient.elements;
  draft.added_elements = added_elements;
  draft.preview = {update.pass.current, log->folds()};
  draft.guesser.note(*update.pass.current);
  draft.guess =
      next.step < draft.rests_until ? std::nullopt : draft.guesser.guess(next, target.weight_dtype);
}

void Lookahead::end_step(bool skipped) {
  const Tick step_due = schedule_.next_step();
  const MutexLock lock(mutex_);
  step_due_ = step_due;
  absl::erase_if(drafts_, [](auto& each) {
    std::erase_if(each.second, [](const DraftPtr& draft) { return draft->log.expired(); });
    return each.second.empty();
  });
  if (guessed_wrong_ || (guessed_ && skipped)) ++wrong_guesses_;
  if (guessed_wrong_ || guessed_) ++guessed_steps_;
  guessed_ = guessed_wrong_ = false;
}

void Lookahead::finish() {
  const MutexLock lock(mutex_);
  while (!stack_.empty() || !fetched_.empty() || tasks_in_hand_ > 0) task_done_.wait(mutex_);
}

bool Lookahead::give_way() {
  const MutexLock lock(mutex_);
  const bool had_room = std::exchange(patches_, nullptr) != nullptr;
  clear_queue();
  while (tasks_in_hand_ > 0) task_done_.wait(mutex_);
  for (const auto& [weights, drafts] : drafts_) {
    for (const DraftPtr& draft : drafts) close(*draft);
  }
  return had_room;
}

void Lookahead::report(Stats& stats) const {
  stats.guessed_steps = guessed_steps_;
  stats.wrong_guesses = wrong_guesses_;
}

// What is in memory already counts for a little, so that the queue stays short.
void Lookahead::fetch() {
  const uint64_t chunk_bytes = store_.settings().chunk_bytes;
  while (!stack_.empty() && (fetched_.empty() || fetched_bytes_ < store_.read_ahead_bytes()) &&
         store_.drive_has_room(fetched_bytes_ / chunk_bytes)) {
    const DraftPtr draft = stack_.back();
    const size_t piece = draft->next_piece++;
    const LogPtr log = draft->log.lock();
    if (!log || draft->too_large || piece >= draft->patches.size()) {
      stack_.pop_back();
    } else if (const std::optional<uint64_t> bytes = log->prefetch_preview(draft->preview, piece)) {
      fetched_.push_back({draft, piece, *bytes});
      fetched_bytes_ += *bytes;
    }
  }
}

std::optional<Lookahead::Task> Lookahead::next_task(int worker) {
  const MutexLock lock(mutex_);
  while (!stopping_) {
    const bool active = worker < active_workers_;
    if (active) fetch();
    if (active && !fetched_.empty()) {
      Task task = std::move(fetched_.front());
      fetched_.pop_front();
      ++task.draft->tasks_in_hand;
      ++tasks_in_hand_;
      if (!fetched_.empty()) has_work_.notify_all();
      return task;
    }
    task_done_.notify_all();
    if (active && !stack_.empty()) {
      has_work_.wait_until(mutex_, std::chrono::steady_clock::now() + kTimeBetweenLooks);
    } else {
      has_work_.wait(mutex_);
    }
  }
  return std::nullopt;
}

void Lookahead::work(int worker) {
  while (const std::optional<Task> task = next_task(worker)) {
    const double cpu_seconds = thread_cpu_seconds();
    run(*task);
    const MutexLock lock(mutex_);
    spare_cores_.leave_out(thread_cpu_seconds() - cpu_seconds);
    fetched_bytes_ = minus_or_zero(fetched_bytes_, task->bytes);
    --task->draft->tasks_in_hand;
    --tasks_in_hand_;
    task_done_.notify_all();
  }
}

// An error of the drive costs the patch, and the ordinary update reports it if it lasts.
void Lookahead::run(const Task& task) {
  Draft& draft = *task.draft;
  const LogPtr log = draft.log.lock();
  if (!log) return;
  std::optional<TraceSpan> span;  // from when the state has arrived
  const uint64_t elements = log->segment_of(task.piece).size();
  bool too_large = false;
  std::vector<std::byte> bytes;
  const auto look = [&](const optim::UpdateRule& rule, const optim::UpdateArrays& arrays) {
    if (!span) span.emplace("update ahead", draft.name, store_.trace().get());
    if (too_large) return;
    const uint64_t most_bytes = most_patch_bytes(elements, arrays.weight_dtype, draft.packed);
    bytes.reserve(most_bytes);
    optim::extend_patch(rule, *draft.guess, arrays, bytes);
    too_large = bytes.size() > most_bytes;
  };
  if (!log->preview(draft.preview, task.piece, schedule_.next_step(), look)) return;

  std::shared_ptr<PatchStore> patches;
  Tick due = 0;
  {
    const MutexLock lock(mutex_);
    guessed_ = draft.worked = true;
    draft.too_large |= too_large;
    patches = patches_;
    due = step_due_;
  }
  if (too_large || !patches) return;
  StoredPatch patch = patches->put(bytes, due);
  const MutexLock lock(mutex_);
  if (!patch) {
    full_ = true;
    clear_queue();
  }
  draft.patches[task.piece] = std::move(patch);
}

}  // namespace spillway::engine
