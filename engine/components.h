// Builds the components of an engine, each from those below it, and owns them.
//
// Only the files beside this one, which implement the public headers, see all of them together.
#pragma once

#include "core/telemetry/trace_file.h"
#include "engine/access/group.h"
#include "engine/access/lease.h"
#include "engine/checkpoint/background_save.h"
#include "engine/plan/interleaver.h"
#include "engine/schedule/tier_budgets.h"
#include "engine/train/step.h"
#include "engine/train/turn.h"

namespace spillway::engine {

class Components {
 public:
  static absl::StatusOr<std::shared_ptr<Components>> create(const Settings& settings,
                                                            const tier::Seams& seams = {});
  // With the environment's settings, and for one of several ranks unless `collectives` is null.
  static absl::StatusOr<std::shared_ptr<Components>> create(
      const Config& config, const std::shared_ptr<Collectives>& collectives,
      const tier::Seams& seams = {});
  ~Components();

  // Waits for what changes a tensor or its state in the background.
  absl::Status synchronize();
  // Waits for the uploads that were asked for ahead of their use.
  absl::Status await_prefetches();
  bool needs_rescue() const { return !health.status().ok() || store->cannot_write(); }
  // Lets the updates go on that an error has stopped. If the spill drive takes no more writes, they
  // go to `folder` from now on.
  absl::Status rescue(const std::filesystem::path& folder);

  // Waits for a save or for updates, or ends the logs, if that may make room in the tier. Says
  // whether it has done any of those.
  bool free_spare(Tier tier);
  // Ends the logs, and gives the drives back the spill space that the run does not need. Says
  // whether there was any.
  bool give_back_spare_space();

  MemoryReport memory_report() const;
  // Ends the message of a budget error with the memory report. Each public function does that once.
  absl::Status with_report(const absl::Status& status) const;
  template <typename T>
  absl::StatusOr<T> with_report(absl::StatusOr<T> result) const {
    return result.ok() ? std::move(result) : with_report(result.status());
  }

  Health health;
  const std::unique_ptr<tier::TensorStore> store;
  std::unique_ptr<TraceFile> trace_file;  // null unless there is a trace
  StallLog stalls{store->trace().get()};
  tier::OptionalDevice device{*store, health};

  Schedule schedule{*store, device};
  TierBudgets budgets{*store, device, schedule};
  HostCopies copies{*store, device, schedule, health, stalls};

  Logs logs{*store, copies};
  Pipeline pipeline{*store, logs, health};
  Lookahead lookahead{*store, device, schedule, logs};
  Gradients gradients{*store, schedule, copies, lookahead};
  Masters masters{*store, schedule, copies};
  States states{*store, schedule, copies, health};
  Stepper stepper{*store, device, schedule, copies,    gradients, masters,
                  states, logs,   pipeline, lookahead, health};
  Turns turns{health};

  LocalTensors tensors{*store, device, schedule, copies, gradients, masters, states, health};
  Registry registry{health};
  Leases leases{*store, device, schedule, copies, masters, tensors, registry};
  std::unique_ptr<Group> group = std::make_unique<Group>(tensors, registry);
  Interleaver interleaver{*store, device};
  LatestSave latest_save;

 private:
  explicit Components(std::unique_ptr<tier::TensorStore> made);
  // Says whether any were under way, and have finished.
  bool await_updates();
  // Says whether there were any. Their room is free once it returns.
  bool end_logs();
};

// The elements that so many bytes are, from that offset on.
absl::StatusOr<Segment> range_of_bytes(const TensorAccess& tensor, uint64_t offset_elements,
                                       size_t bytes);
// Those ranges as the values of a tensor, or an error if they are not as many.
absl::StatusOr<tier::SourceRuns> runs_for(const TensorAccess& tensor,
                                          std::span<const FileRange> ranges);

}  // namespace spillway::engine
