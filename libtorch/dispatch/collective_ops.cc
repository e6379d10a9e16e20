#include "libtorch/dispatch/collective_ops.h"

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

namespace spillway::libtorch {
namespace {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// A lease that any thread may end.
class Hold {
 public:
  explicit Hold(std::unique_ptr<StorageLease> lease) : lease_(std::move(lease)) {
    if (const auto gpu = lease_->gpu()) stream_ = stream_of(*gpu);
  }

  // On a GPU a wait holds back only the current stream, and that has to be the lease's.
  void end(const std::function<void()>& wait) {
    const std::lock_guard lock(mutex_);
    if (!lease_) return;
    const c10::OptionalStreamGuard guard(stream_);
    if (stream_) wait();
    lease_.reset();
  }

 private:
  std::mutex mutex_;
  std::unique_ptr<StorageLease> lease_;
  std::optional<c10::Stream> stream_;
};

// The holds that nobody may wait for. Without a future, one lasts until the next step.
struct Unattended {
  Mutex mutex{LockLevel::kCollectiveCalls};
  std::vector<std::pair<std::shared_ptr<Hold>, FuturePtr>> holds ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since a group's threads may run until the process ends.
Unattended& unattended() {
  static auto* const instance = new Unattended;
  return *instance;
}

// Ends the holds that `is_over` accepts, and returns whether there were any.
bool end_unattended(absl::FunctionRef<bool(const FuturePtr&)> is_over) {
  decltype(Unattended::holds) over;
  {
    Unattended& all = unattended();
    const UnwindableLock lock(all.mutex);
    const auto rest = std::ranges::stable_partition(
        all.holds, [&](const auto& each) { return !is_over(each.second); });
    over.assign(rest.begin(), rest.end());
    all.holds.erase(rest.begin(), rest.end());
  }
  for (const auto& [hold, future] : over) {
    if (future) future->wait();
    hold->end([&done = future] {
      if (done) done->wait();
    });
  }
  return !over.empty();
}

void leave_unattended(const std::shared_ptr<Hold>& hold, const FuturePtr& future) {
  end_unattended([](const FuturePtr& each) { return each && each->completed(); });
  // A future's callback may come after whoever waited for it has gone on.
  if (future)
    future->addCallback([hold](c10::ivalue::Future& done) { hold->end([&] { done.wait(); }); });
  Unattended& all = unattended();
  const UnwindableLock lock(all.mutex);
  all.holds.emplace_back(hold, future);
}

// Null for work that has none, as Gloo's between two ranks.
FuturePtr future_of(c10d::Work& work) {
  try {
    return work.getFuture();
  } catch (const std::exception&) {
    return {};
  }
}

class HoldingWork final : public c10d::Work {
 public:
  HoldingWork(c10::intrusive_ptr<c10d::Work> inner, std::shared_ptr<Hold> hold)
      : Work(-1, inner->retrieveOpType()), hold_(std::move(hold)), inner_(std::move(inner)) {}
  // Work without a future is cancelled with its last reference, which goes before the hold.
  ~HoldingWork() override {
    if (ended_) return;
    if (const FuturePtr future = future_of(*inner_)) leave_unattended(hold_, future);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const bool done = inner_->wait(timeout);
    if (!done) return done;
    hold_->end([&] { inner_->wait(timeout); });
    return ended_ = true;
  }
  FuturePtr getFuture() override {
    FuturePtr future = inner_->getFuture();
    if (!ended_.exchange(true)) leave_unattended(hold_, future);
    return future;
  }

  bool isCompleted() override { return inner_->isCompleted(); }
  bool isSuccess() const override { return inner_->isSuccess(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  std::vector<at::Tensor> result() override { return inner_->result(); }
  void synchronize() override { inner_->synchronize(); }
  void blockCurrentStream() override { inner_->blockCurrentStream(); }
  void abort() override { inner_->abort(); }
  FuturePtr getFutureResult() override { return inner_->getFutureResult(); }
  float getDuration() const override { return inner_->getDuration(); }
  uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }

 private:
  const std::shared_ptr<Hold> hold_;
  const c10::intrusive_ptr<c10d::Work> inner_;
  std::atomic<bool> ended_ = false;
};

}  // namespace

void hold_until_done(c10::IValue& work, std::unique_ptr<StorageLease> lease, bool between_two) {
  // Ranks write what they share in the order of their calls, so that waits for the caller's `wait`.
  const bool ends_by_itself = !between_two && !lease->gpu() && !lease->holds_shared_tensors();
  const auto inner = work.toCustomClass<c10d::Work>();
  const auto hold = std::make_shared<Hold>(std::move(lease));
  if (!inner) {
    // NCCL has put it on the current stream. Between two ranks, it waits for the rest of a batch.
    if (between_two) leave_unattended(hold, {});
    return;
  }
  if (const FuturePtr future = ends_by_itself ? future_of(*inner) : FuturePtr())
    leave_unattended(hold, future);
  work = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<HoldingWork>(inner, hold));
}

void release_finished_collectives() {
  end_unattended([](const FuturePtr& future) { return !future || future->completed(); });
}

bool finish_collectives() {
  return end_unattended([](const FuturePtr& future) { return future.defined(); });
}

}  // namespace spillway::libtorch
