#include "engine/access/lease.h"

#include <algorithm>

#include "core/status.h"

namespace spillway::engine {

const Tensor& OpenLease::largest() const {
  const auto bytes = [](const LeasePart& part) {
    return part.range.size() * size_of(part.tensor->dtype);
  };
  return *std::ranges::max_element(parts_, {}, bytes)->tensor;
}

absl::Status OpenLease::with_names(const absl::Status& status) const {
  std::vector<TensorPtr> tensors;
  for (const LeasePart& part : parts_) tensors.push_back(part.tensor);
  return engine::with_names(status, tensors);
}

absl::StatusOr<std::unique_ptr<OpenLease>> Leases::open(std::span<const Range> ranges,
                                                        std::optional<DeviceStream> stream) const {
  if (stream) {
    SPILLWAY_ASSIGN_OR_RETURN(tier::DeviceTier* const device, device_.require());
    SPILLWAY_RETURN_IF_ERROR(device->device.check_stream(*stream));
  }
  auto lease = try_open(ranges, stream);
  // What has been gathered ahead is pinned on the device, and may be all that is in the way.
  if (stream && absl::IsResourceExhausted(lease.status()) && schedule_.drop_gathered())
    return try_open(ranges, stream);
  return lease;
}

absl::StatusOr<std::unique_ptr<OpenLease>> Leases::try_open(
    std::span<const Range> ranges, std::optional<DeviceStream> stream) const {
  const Tier tier = stream ? Tier::kDevice : Tier::kHost;
  OpenLease::Parts parts;
  for (const Range& range : ranges) {
    SPILLWAY_ASSIGN_OR_RETURN(const TensorAccessPtr tensor, registry_.find(range.tensor));
    SPILLWAY_ASSIGN_OR_RETURN(const Segment elements,
                              tensor->check_range(range.offset_elements, range.elements));
    SPILLWAY_ASSIGN_OR_RETURN(LeasePart part, tensor->open(range, elements, tier));
    parts.push_back(std::move(part));
  }
  for (const LeasePart& part : parts) {
    if (part.remote) SPILLWAY_RETURN_IF_ERROR(part.remote->await(tier));
  }
  auto lease = stream ? make_on_device(std::move(parts), *stream) : make_on_host(std::move(parts));
  if (ranges.empty()) return lease;
  SPILLWAY_RETURN_IF_ERROR(lease->place());
  for (const LeasePart& part : lease->parts_) {
    if (part.remote) part.remote->note_granted();
  }
  lease->trace_ = store_.trace().get();
  if (lease->trace_ != nullptr) lease->granted_at_ = TraceLog::Clock::now();
  return lease;
}

}  // namespace spillway::engine
