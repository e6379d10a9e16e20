#include "libtorch/dispatch/step_listing.h"

#include <atomic>
#include <thread>
#include <vector>

#include "core/mutex.h"
#include "core/threads.h"
#include "libtorch/platform/waiting.h"

namespace spillway::libtorch {
namespace {

// Every operation asks whether other threads have steps. With this count it needs no lock for that.
thread_local int own_steps = 0;

}  // namespace

struct StepListing::Entry {
  Lock lock() {
    Lock held(mutex, std::try_to_lock);
    if (!held) wait_for_other_thread([&] { held.lock(); });
    return held;
  }

  StreamedStep* step = nullptr;
  const std::thread::id thread = std::this_thread::get_id();
  const ForkWatch fork_watch;
  std::recursive_mutex mutex;
};

struct StepListing::List {
  Mutex mutex;
  std::vector<std::shared_ptr<Entry>> entries ABSL_GUARDED_BY(mutex);
  std::atomic<int> count = 0;
};

// Never destroyed, since other threads may outlive the main one.
StepListing::List& StepListing::list() {
  static auto* const all = new List;
  return *all;
}

StepListing::StepListing(StreamedStep& step) : entry_(std::make_shared<Entry>()) {
  entry_->step = &step;
  List& all = list();
  const MutexLock listed(all.mutex);
  all.entries.push_back(entry_);
  ++all.count;
  ++own_steps;
}

StepListing::~StepListing() {
  const Lock unvisited = lock();
  entry_->step = nullptr;
  List& all = list();
  const MutexLock listed(all.mutex);
  std::erase(all.entries, entry_);
  --all.count;
  --own_steps;
}

StepListing::Lock StepListing::lock() const { return entry_->lock(); }

bool StepListing::any_on_other_threads() { return list().count > own_steps; }

void StepListing::visit_all(bool also_own, absl::FunctionRef<void(StreamedStep&)> visit) {
  List& all = list();
  if (all.count == 0) return;
  std::vector<std::shared_ptr<Entry>> entries;
  {
    const MutexLock listed(all.mutex);
    entries = all.entries;
  }
  for (const auto& entry : entries) {
    const bool is_own = entry->thread == std::this_thread::get_id();
    if ((is_own && !also_own) || entry->fork_watch.in_child()) continue;
    const Lock held = entry->lock();
    if (entry->step != nullptr) visit(*entry->step);
  }
}

}  // namespace spillway::libtorch
