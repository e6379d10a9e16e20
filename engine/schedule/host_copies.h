// Reaches the host's copy of a tensor: waits for what is on its way there, and scans it.
#pragma once

#include "core/telemetry/stall_log.h"
#include "engine/schedule/schedule.h"

namespace spillway::engine {

// Every wait is charged to the tensor, and every error names it. Safe from several threads.
class HostCopies {
 public:
  HostCopies(tier::TensorStore& store, const tier::OptionalDevice& device, const Schedule& schedule,
             const Health& health, StallLog& stalls)
      : store_(store), device_(device), schedule_(schedule), health_(health), stalls_(stalls) {}

  // Waits for what was written or handed in on the device.
  absl::Status await_downloads(const Tensor& tensor) const ABSL_LOCKS_EXCLUDED(tensor.mutex);
  // Waits until its updates have passed `end_elements`.
  absl::Status await_updates(Tensor& tensor, uint64_t end_elements = Range::kToEnd) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  // The same for all the updates of a state, whose waits are charged to `name`.
  absl::Status await_updates(std::span<const PendingUpdatePtr> updates,
                             const std::string& name) const;
  // Call it before the host's copy changes.
  void drop_replicas(const Tensor& tensor) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);

  // The tensor's values, for a scan that does not count as a use.
  Operand values_of(const Tensor& tensor, Access access) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex);
  absl::Status scan(const Tensor& tensor, const Operands& operands, Segment range,
                    tier::Visit visit) const;
  // The same for optimizer state, whose waits are charged to `name`.
  absl::Status scan_state(const std::string& name, const Operands& operands, Segment range,
                          tier::Visit visit) const;
  void charge(const Tensor& tensor, const Stalls& stall) const;
  void charge_state(const std::string& name, const Stalls& stall) const {
    if (stall.seconds() > 0) stalls_.add(name, Role::kOptimizerState, stall);
  }

 private:
  tier::TensorStore& store_;
  const tier::OptionalDevice& device_;
  const Schedule& schedule_;
  const Health& health_;
  StallLog& stalls_;
};

}  // namespace spillway::engine
