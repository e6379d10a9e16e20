// The budgets as they are now, and changing them during a run.
#pragma once

#include "engine/schedule/schedule.h"

namespace spillway::engine {

// Safe from several threads.
class TierBudgets {
 public:
  TierBudgets(tier::TensorStore& store, tier::OptionalDevice& device, Schedule& schedule)
      : store_(store), device_(device), schedule_(schedule), config_(store.settings().config) {}

  // These are as their namesakes in spillway/store.h.
  Config config() const;
  absl::Status set_budgets(const Budgets& budgets);
  absl::Status use_device(int index);

 private:
  tier::TensorStore& store_;
  tier::OptionalDevice& device_;
  Schedule& schedule_;
  mutable Mutex mutex_{LockLevel::kBudgets};
  Config config_ ABSL_GUARDED_BY(mutex_);  // but for its thresholds
};

}  // namespace spillway::engine
