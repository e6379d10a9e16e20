#include "engine/access.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cstring>

#include "core/status.h"
#include "engine/device_tier.h"
#include "engine/gradients.h"
#include "engine/masters.h"
#include "tier/refusal.h"

namespace spillway::engine {

absl::Status make_current(Core& core, Tensor& tensor, Access access, uint64_t end_elements) {
  // An update only reads its gradient, so others may read along.
  if (!tensor.is_gradient() || access != Access::kRead) {
    const bool part = access == Access::kRead && end_elements < tensor.elements;
    SPILLWAY_RETURN_IF_ERROR(core.await_updates(tensor, part ? end_elements : Range::kToEnd));
  }
  return tensor.is_gradient() ? reveal_gradient(core, tensor) : absl::OkStatus();
}

absl::Status check_one_tier(Tensor& tensor, Tier tier, Access access) {
  const Leases& leases = tensor.leases;
  const bool on_host = tier == Tier::kHost;
  const int others = on_host ? leases.device : leases.host;
  const int other_writers = on_host ? leases.device_writers : leases.host_writers;
  if ((access == Access::kRead ? other_writers : others) == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      tensor.name(), " is leased on the ", on_host ? "device" : "host",
      ", where a write in one tier would not show in the other; end that lease first"));
}

absl::StatusOr<std::unique_ptr<Borrowing>> HostBorrowing::begin(std::shared_ptr<Core> shared_core,
                                                                std::span<const Range> ranges) {
  Core& core = *shared_core;
  SPILLWAY_RETURN_IF_ERROR(core.health());
  auto borrowing = std::make_unique<HostBorrowing>(std::move(shared_core));
  absl::InlinedVector<tier::Extent, 2> extents;
  for (const Range& range : ranges) {
    SPILLWAY_ASSIGN_OR_RETURN(extents.emplace_back(), borrowing->open(range));
  }

  Stalls stall;
  auto pin = core.store->pin(extents, tier::Tenure::kHeld, stall);
  if (!extents.empty()) {
    const auto largest = std::ranges::max_element(extents, {}, &tier::Extent::bytes);
    const Tensor& tensor = *borrowing->loans_[largest - extents.begin()].tensor;
    core.charge(tensor, stall);
    if (pin.ok()) borrowing->trace_from_now(tensor);
  }
  if (!pin.ok()) {
    std::vector<std::shared_ptr<Tensor>> tensors;
    for (const Loan& loan : borrowing->loans_) tensors.push_back(loan.tensor);
    return with_names(pin.status(), tensors);
  }
  borrowing->pin_.emplace(*std::move(pin));
  for (size_t i = 0; i < extents.size(); ++i)
    borrowing->note_use(*borrowing->loans_[i].tensor, extents[i]);
  return borrowing;
}

// Parts that are written, as in loading, and the gradients that users look at are not followed.
void HostBorrowing::note_use(const Tensor& tensor, const tier::Extent& extent) const {
  Prefetcher& prefetcher = core_->prefetcher;
  const bool reads = extent.access == Access::kRead;
  if (tensor.is_gradient()) {
    if (!tensor.subject.gradient) core_->store->expect(extent, prefetcher.now());
  } else if (tensor.role == Role::kActivation) {
    if (!reads) core_->store->expect(extent, prefetcher.latest_next_use());
  } else if (reads || extent.bytes == tensor.bytes()) {
    prefetcher.use(tensor.subject,
                   {extent.buffer, extent.access, nullptr, extent.offset_bytes, extent.bytes});
  } else {
    core_->store->expect(extent, prefetcher.now());
  }
}

absl::StatusOr<tier::Extent> HostBorrowing::open(const Range& range) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto found, core_->find_on_host(range.tensor));
  Tensor& tensor = *found;
  SPILLWAY_ASSIGN_OR_RETURN(const Segment segment,
                            check_range(tensor, range.offset_elements, range.elements));
  const size_t width = size_of(tensor.dtype);
  const uint64_t elements = segment.end - segment.begin;

  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(check_one_tier(tensor, Tier::kHost, range.access));
  SPILLWAY_RETURN_IF_ERROR(make_current(*core_, tensor, range.access, segment.end));
  if (range.access != Access::kRead) {
    SPILLWAY_RETURN_IF_ERROR(keep_replaced(*core_, tensor, segment));
    ++tensor.leases.host_writers;
    tensor.note_change();
    core_->invalidate_replica(tensor);
  }
  ++tensor.leases.host;
  loans_.push_back({found, segment, range.access});
  return tier::Extent{tensor.values, segment.begin * width, elements * width, range.access};
}

absl::Status with_names(const absl::Status& status,
                        std::span<const std::shared_ptr<Tensor>> tensors) {
  std::string subject = tensors.front()->name();
  if (tensors.size() > 1) absl::StrAppend(&subject, ", with ", tensors[1]->name());
  if (tensors.size() > 2) absl::StrAppend(&subject, " and ", tensors.size() - 2, " more");
  if (!tier::is_refusal(status)) return annotate(status, subject);
  return {status.code(), absl::StrCat(subject, tensors.size() > 1 ? ", " : " ", status.message())};
}

HostBorrowing::~HostBorrowing() {
  for (const Loan& loan : loans_) close(loan);
}

void HostBorrowing::close(const Loan& loan) {
  Tensor& tensor = *loan.tensor;
  const MutexLock lock(tensor.mutex);
  --tensor.leases.host;
  if (loan.access == Access::kRead) return;
  --tensor.leases.host_writers;
  ++tensor.changes;
  if (pin_ && tensor.is_gradient()) note_gradient_written(tensor);
  drop_unchanged(*core_, tensor, loan.range);
}

void prefetch(Core& core, const Range& range, Tier tier) {
  const auto found = core.find(range.tensor);
  if (!found.ok()) return;
  Tensor& wanted = **found;
  const auto part = check_range(wanted, range.offset_elements, range.elements);
  BufferPtr values;
  {
    const MutexLock lock(wanted.mutex);
    values = wanted.values;
  }
  if (!part.ok() || !values) return;
  const Tick now = core.prefetcher.now();
  DeviceTier* const device = tier == Tier::kDevice ? core.device() : nullptr;
  if (device != nullptr &&
      device->prefetch(range.tile ? Region{*found, *part} : Region::whole(*found), values, now))
    return;
  const size_t width = size_of(wanted.dtype);
  core.store->prefetch({values, part->begin * width, (part->end - part->begin) * width}, now);
}

absl::Status write(Core& core, Tensor& tensor, Segment range, const std::byte* bytes) {
  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(check_one_tier(tensor, Tier::kHost, Access::kWrite));
  core.invalidate_replica(tensor);
  return store_values(core, tensor, range, bytes);
}

absl::Status store_values(Core& core, Tensor& tensor, Segment range, const std::byte* bytes) {
  SPILLWAY_RETURN_IF_ERROR(make_current(core, tensor, Access::kWrite));
  if (tensor.is_gradient()) note_gradient_written(tensor);
  tensor.note_change();
  const size_t width = size_of(tensor.dtype);
  const Streams streams = {core.stream_of(tensor, Access::kOverwrite)};
  const auto copy = [&](const Piece& piece) {
    std::memcpy(piece.data[0], bytes + (piece.first - range.begin) * width, piece.elements * width);
  };
  // A chunk at a time, since the room for replaced weights may not hold more.
  for (Segment part{0, range.begin}; part.end < range.end;) {
    part = segment_at(*core.store, streams, part.end, range.end);
    SPILLWAY_RETURN_IF_ERROR(keep_replaced(core, tensor, part));
    SPILLWAY_RETURN_IF_ERROR(core.sweep(tensor, streams, part, copy));
    drop_unchanged(core, tensor, part);
  }
  return absl::OkStatus();
}

absl::Status read(Core& core, Tensor& tensor, Segment range, std::byte* bytes) {
  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(check_one_tier(tensor, Tier::kHost, Access::kRead));
  SPILLWAY_RETURN_IF_ERROR(make_current(core, tensor, Access::kRead, range.end));
  const size_t width = size_of(tensor.dtype);
  return core.sweep(tensor, {core.stream_of(tensor, Access::kRead)}, range,
                    [&](const Piece& piece) {
                      std::memcpy(bytes + (piece.first - range.begin) * width, piece.data[0],
                                  piece.elements * width);
                    });
}

}  // namespace spillway::engine
