// One step of an optimizer: it begins, takes each parameter's gradient, and commits or is skipped.
#pragma once

#include "engine/train/gradients.h"
#include "engine/train/masters.h"
#include "engine/train/pipeline.h"
#include "engine/train/states.h"

namespace spillway::engine {

// What every step works through, and the counts that last from one to the next. Whoever uses it or
// a step holds the engine's turn, except to read the counts.
struct Stepper {
  void report(Stats& stats) const;

  tier::TensorStore& store;
  const tier::OptionalDevice& device;
  const Schedule& schedule;
  const HostCopies& copies;
  Gradients& gradients;
  Masters& masters;
  States& states;
  Logs& logs;
  Pipeline& pipeline;
  Lookahead& lookahead;
  Health& health;
  std::atomic<uint64_t> steps = 0;  // with those that the caller takes by itself
  std::atomic<uint64_t> skipped_steps = 0;
  std::atomic<uint64_t> updated_elements = 0;
};

// No value changes before `commit`, so a step is aborted by destroying it.
class Step {
 public:
  // A rehearsed step moves and computes as much as ever, changes nothing, and is never skipped.
  Step(Stepper& stepper, bool rehearsal)
      : stepper_(stepper), rehearsal_(rehearsal), with_logs_(stepper.logs.in_play()) {}

  // Takes a gradient that is present, for the weights from `offset_elements` on.
  absl::Status take(TensorPtr weights, uint64_t offset_elements, TensorPtr gradient, StatePtr state,
                    const RuleOptions& options);
  // After the last `take`, this gets the threads and the room that `commit` needs. Returns how many
  // of the gradients hold an infinity or a NaN.
  absl::StatusOr<double> prepare();

  // Starts the updates, each with the scale that is noted beside its gradient, in the order in
  // which the weights will be needed. Returns what they read first.
  absl::StatusOr<std::vector<tier::Extent>> commit();
  // Counts the step as skipped.
  void skip();

 private:
  struct Participant {
    TensorPtr weights;
    TensorPtr gradient;
    StatePtr state;
    Segment range;
    RuleOptions options;
    Tick due = 0;  // when its weights are next needed
  };

  absl::Status announce_skip(const Participant& cause) const;
  static size_t count_independent(std::span<const Participant> participants);
  absl::Status await_earlier_updates(const Participant& participant) const;
  UpdateTarget target_of(const Participant& participant) const;
  void resize_logs() const;
  Update make_update(const Participant& participant) const;
  absl::StatusOr<std::vector<tier::Extent>> launch(std::span<Participant> participants) const;

  Stepper& stepper_;
  const bool rehearsal_;
  const bool with_logs_;
  std::vector<Participant> participants_;
  size_t non_finite_ = 0;
};

}  // namespace spillway::engine
