#include "libtorch/interleave/interleave.h"

#include <absl/container/node_hash_map.h>

#include "core/stopwatch.h"
#include "libtorch/interleave/member.h"
#include "libtorch/interleave/thread_state.h"

namespace spillway::libtorch {
namespace {

// What is known of one kind of work on one model.
struct History {
  // That of the largest micro-batch in the last call. It has no points until one has ended.
  MicroBatchProfile profile;
  ChangeOrder order;
};

// What a Runtime keeps from one call to the next.
struct Kept {
  // Beyond this many, they are all forgotten.
  static constexpr size_t kMostHistories = 64;

  std::vector<std::unique_ptr<Worker>> workers;
  // By the kind of work, and by the grad mode and the weights that it starts with.
  absl::node_hash_map<std::tuple<uint64_t, bool, TensorId>, History> histories;
};

Kept& kept_by(Runtime& runtime) {
  if (!runtime.interleaving) runtime.interleaving = std::make_shared<Kept>();
  return *static_cast<Kept*>(runtime.interleaving.get());
}

uint64_t bulk_of(const MicroBatchProfile& profile) {
  uint64_t live_bytes = 0;
  for (const auto& point : profile.points) live_bytes = std::max(live_bytes, point.live_bytes);
  return profile.saved_bytes + live_bytes;
}

// One call. It runs on the caller's thread, and gives the turns.
//
// The plan comes from the history, once the first micro-batch has shown which that is. If there is
// none yet, that one runs alone, and the plan for the rest comes from it.
class Scheduler {
 public:
  Scheduler(Runtime& runtime, size_t count, const Work& work, Frontend& frontend)
      : engine_(runtime.engine),
        count_(count),
        work_(work),
        kept_(kept_by(runtime)),
        caller_(runtime),
        group_{runtime, frontend, ProcessState({runtime.device()}),
               [this](const ManagedStorage& weights) { recall(weights); }} {}

  void run() {
    run_group();
    if (!error_ && started_ < count_) run_later_groups();
    // Every rank asks for the others' histories and makes a plan, once in each call.
    if (!error_ && history_ == nullptr) attempt([this] { all_have_history(false); });
    if (!error_ && !plan_) attempt([this] { make_plan({}, 1); });
    group_.process.finish();
    if (history_ != nullptr) {
      if (largest_) keep_profile();
      if (group_.has_misread) history_->profile = {};
      group_.order.end_call(/*is_complete=*/!error_);
      history_->order = std::move(group_.order);
    }
    if (!error_) return;
    kept_.workers.clear();
    std::rethrow_exception(error_);
  }

 private:
  // The first error ends all micro-batches.
  template <typename Action>
  void attempt(const Action& action) {
    try {
      action();
    } catch (...) {
      const std::lock_guard lock(error_mutex_);
      if (!error_) error_ = std::current_exception();
      group_.is_cancelled = true;
    }
  }

  void recall(const ManagedStorage& weights) {
    if (history_ != nullptr) return;
    if (kept_.histories.size() > Kept::kMostHistories) kept_.histories.clear();
    history_ =
        &kept_.histories[{work_.kind, c10::GradMode::is_enabled(), weights.id_without_values()}];
    group_.order.recall(std::move(history_->order));
    if (!all_have_history(!history_->profile.points.empty())) return;
    make_plan(history_->profile, count_ - started_ + 1);
    begin_block(*group_.members.back());
  }

  bool all_have_history(bool own) {
    return std::ranges::count(check(engine_.all_gather(own ? "known" : "")), "") == 0;
  }

  void keep_profile() {
    largest_->seconds = history_->profile.seconds;
    history_->profile = *largest_;
  }

  void make_plan(MicroBatchProfile profile, size_t micro_batches) {
    profile.outside_bytes = group_.runtime.activations.allowance_by_settings(profile.tier);
    plan_ = check(engine_.plan_interleaving(profile, micro_batches));
    if (plan_->group_size == 1) return;
    group_.outside_bytes = plan_->outside_bytes;
    for (const auto& [point, block, fits] : plan_->stops) {
      group_.stops[point].block = block;
      group_.block_fits.resize(block + 1, fits);
    }
    for (const MicroBatchProfile::Point& point : profile.points) {
      if (const auto stop = group_.stops.find(point.name); stop != group_.stops.end())
        stop->second.live_bytes = point.live_bytes;
    }
  }

  void begin_block(const Member& first) {
    block_ = first.block();
    first.block_fits() ? engine_.begin_block() : engine_.end_block();
  }

  // These do not wait for the update, so they show how long a micro-batch takes on a device. A wait
  // for the drive may have hidden some of that, so an earlier figure fades only slowly.
  void run_later_groups() {
    constexpr double kFading = 0.95;
    const bool is_timed = group_.runtime.device_index >= 0;
    const auto waited_seconds = [&] {
      const Stalls stalls = is_timed ? engine_.stats().stalls : Stalls();
      return stalls.disk_seconds + stalls.host_seconds + stalls.update_seconds;
    };
    const auto later = static_cast<double>(count_ - started_);
    const double waited_before = waited_seconds();
    const Stopwatch watch;
    while (!error_ && started_ < count_) run_group();
    if (error_ || history_ == nullptr || !is_timed) return;
    double& seconds = history_->profile.seconds;
    seconds =
        std::max(kFading * seconds, (watch.seconds() - (waited_seconds() - waited_before)) / later);
  }

  void run_group() {
    if (started_ == count_) return;
    is_admitting_ = true;
    group_.turn_bytes = 0;
    attempt([this] {
      if (!plan_ && largest_) make_plan(*largest_, count_ - started_);
      admit();
      begin_block(*group_.members.back());
    });
    while (Member* const member = next()) give_turn(*member);
    attempt([this] { group_.sums.end_all(); });
    engine_.end_block();
    group_.members.clear();
  }

  void admit() {
    if (kept_.workers.size() == group_.members.size())
      kept_.workers.push_back(std::make_unique<Worker>());
    Worker& worker = *kept_.workers[group_.members.size()];
    const bool watched = !plan_ || plan_->group_size > 1;
    Member& member =
        *group_.members.emplace_back(std::make_unique<Member>(group_, worker, started_++, watched));
    worker.assign([this, &member] {
      attempt([&] {
        if (!group_.is_cancelled) caller_.run([&] { member.run(work_); });
      });
    });
  }

  // Members join one by one, each when the one before it has come to a stop. So what they do
  // before that is in the plain loop's order, and it is known how large they are.
  bool may_admit() const {
    if (!is_admitting_ || group_.is_cancelled || started_ == count_ || group_.members.empty())
      return false;
    const Member& last = *group_.members.back();
    double size = 0;
    for (const auto& member : group_.members) size += member->size();
    return last.block() > 0 && !last.has_ended() && group_.members.size() < plan_->group_size &&
           size + 1 <= plan_->capacity;
  }

  // The one that is furthest behind, and of those the first. The first that has not ended waits for
  // nobody, so there always is one.
  Member* next() {
    if (may_admit()) attempt([this] { admit(); });
    Member* chosen = nullptr;
    for (const auto& member : group_.members) {
      if (member->has_ended() || (member->is_waiting() && !group_.is_cancelled)) continue;
      if (chosen == nullptr || member->block() < chosen->block()) chosen = member.get();
    }
    return chosen;
  }

  void give_turn(Member& member) {
    const size_t index = member.index();
    if (member.block() > 0) is_admitting_ = false;
    if (member.block() != block_) {
      attempt([this] { group_.sums.end_all(); });
      begin_block(member);
    }
    group_.process.enter(index);
    attempt([&] { group_.frontend.enter(index); });
    const bool has_ended =
        member.worker().resume([this] { attempt([this] { group_.frontend.check_interrupts(); }); });
    group_.process.leave(index);
    attempt([&] { group_.frontend.leave(index); });
    if (!has_ended) return;
    group_.process.end(index);
    attempt([&] { group_.frontend.end(index); });
    std::optional<MicroBatchProfile> profile = member.end(/*succeeded=*/!group_.is_cancelled);
    if (profile && (!largest_ || bulk_of(*profile) > bulk_of(*largest_)))
      largest_ = std::move(profile);
  }

  Engine& engine_;
  const size_t count_;
  const Work& work_;
  Kept& kept_;
  const ThreadState caller_;
  Group group_;

  History* history_ = nullptr;
  std::optional<Interleaving> plan_;
  std::optional<MicroBatchProfile> largest_;
  size_t started_ = 0;
  bool is_admitting_ = false;
  size_t block_ = 0;

  std::mutex error_mutex_;  // an interrupt comes while a micro-batch runs
  std::exception_ptr error_;
};

}  // namespace

void interleave(Runtime& runtime, size_t count, const Work& work, Frontend& frontend) {
  const Runtime::Turn turn = runtime.take_turn();
  // Among other things, this refuses a forked child, which has none of the workers.
  check(runtime.engine.reserve());
  Scheduler(runtime, count, work, frontend).run();
}

}  // namespace spillway::libtorch
