#include "engine/schedule/host_copies.h"

#include "core/status.h"

namespace spillway::engine {

absl::Status HostCopies::await_downloads(const Tensor& tensor) const {
  if (tier::DeviceTier* const device = device_.get()) {
    Stalls stall;
    device->downloader.await(tensor.id, stall);
    charge(tensor, stall);
  }
  return health_.status();
}

absl::Status HostCopies::await_updates(Tensor& tensor, uint64_t end_elements) const {
  Stalls stall;
  for (const PendingUpdatePtr& update : tensor.updates) {
    update->hurry(end_elements);
    SPILLWAY_RETURN_IF_ERROR(update->wait(end_elements, stall));
  }
  if (end_elements >= tensor.elements) tensor.updates.clear();
  charge(tensor, stall);
  return absl::OkStatus();
}

absl::Status HostCopies::await_updates(std::span<const PendingUpdatePtr> updates,
                                       const std::string& name) const {
  Stalls stall;
  for (const PendingUpdatePtr& update : updates) {
    update->hurry(Range::kToEnd);
    SPILLWAY_RETURN_IF_ERROR(update->wait(Range::kToEnd, stall));
  }
  charge_state(name, stall);
  return absl::OkStatus();
}

void HostCopies::drop_replicas(const Tensor& tensor) const {
  if (tier::DeviceTier* const device = device_.get()) device->replicas.invalidate(tensor.id);
}

Operand HostCopies::values_of(const Tensor& tensor, Access access) const {
  const Tick next_use = tensor.role != Role::kActivation ? schedule_.next_use(tensor.use_key)
                        : access == Access::kRead        ? schedule_.now()
                                                         : schedule_.latest_next_use();
  return {tensor.values, size_of(tensor.dtype), access, next_use};
}

absl::Status HostCopies::scan(const Tensor& tensor, const Operands& operands, Segment range,
                              tier::Visit visit) const {
  Stalls stall;
  const absl::Status status = tier::scan(store_, operands, range, stall, visit);
  charge(tensor, stall);
  return status.ok() ? status : annotate(status, tensor.name());
}

absl::Status HostCopies::scan_state(const std::string& name, const Operands& operands,
                                    Segment range, tier::Visit visit) const {
  Stalls stall;
  absl::Status status = tier::scan(store_, operands, range, stall, visit);
  charge_state(name, stall);
  return status;
}

void HostCopies::charge(const Tensor& tensor, const Stalls& stall) const {
  if (stall.seconds() > 0) stalls_.add(tensor.name(), tensor.role, stall);
}

}  // namespace spillway::engine
