// Rehearses steps, and measures what they need.
#pragma once

#include "engine/access/group.h"
#include "engine/train/pipeline.h"
#include "engine/train/turn.h"

namespace spillway::engine {

// Each makes one plan.
class Planner {
 public:
  using Steps = std::span<const std::function<absl::Status()>>;

  Planner(tier::TensorStore& store, const tier::OptionalDevice& device, Logs& logs,
          Pipeline& pipeline, Group& group)
      : store_(store), device_(device), logs_(logs), pipeline_(pipeline), group_(group) {}

  // The caller has the turn, and no update is in flight.
  absl::StatusOr<Plan> make_plan(Turns& turns, Steps steps);

 private:
  struct Pass {
    double seconds = 0;
    uint64_t read_bytes = 0;
    uint64_t written_bytes = 0;
    uint64_t written_state_bytes = 0;
  };

  absl::StatusOr<Pass> run(const std::function<absl::Status()>& step);
  absl::StatusOr<Pass> rehearse(Steps steps);
  void add_needs(Plan& plan);
  // All ranks have to run the same passes, so they decide by sums.
  absl::StatusOr<double> add_up(const absl::StatusOr<double>& own) {
    return group_.add_up("go on with a plan", own);
  }

  tier::TensorStore& store_;
  const tier::OptionalDevice& device_;
  Logs& logs_;
  Pipeline& pipeline_;
  Group& group_;
  Turns::Rehearsal rehearsal_;
  Stats counted_;
};

}  // namespace spillway::engine
