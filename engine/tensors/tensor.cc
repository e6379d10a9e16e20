#include "engine/tensors/tensor.h"

#include <absl/strings/str_cat.h>

#include "core/status.h"
#include "tier/host/refusal.h"

namespace spillway::engine {

std::optional<Tensor::Source> Tensor::open_for_upload(absl::FunctionRef<bool()> begin) {
  const MutexLock lock(mutex);
  if (leases.host_writers > 0 || !begin()) return std::nullopt;
  // An update only reads its gradient.
  auto writers = is_gradient() ? std::vector<PendingUpdatePtr>() : updates;
  return Source{values, [pending = std::move(writers), width = size_of(dtype)](uint64_t end_bytes) {
                  Stalls unseen;
                  for (const PendingUpdatePtr& update : pending)
                    SPILLWAY_RETURN_IF_ERROR(update->wait(end_bytes / width, unseen));
                  return absl::OkStatus();
                }};
}

absl::Status Tensor::check_unleased() const {
  if (leases.host + leases.device == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      name(),
      " is leased; end the lease before accumulating, clipping, stepping, clearing or loading"));
}

absl::Status Tensor::lock_and_check_unleased() const {
  const MutexLock lock(mutex);
  return check_unleased();
}

absl::Status Tensor::check_one_tier(Tier tier, Access access) const {
  const bool on_host = tier == Tier::kHost;
  const int others = on_host ? leases.device : leases.host;
  const int other_writers = on_host ? leases.device_writers : leases.host_writers;
  if ((access == Access::kRead ? other_writers : others) == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      name(), " is leased on the ", on_host ? "device" : "host",
      ", where a write in one tier would not show in the other; end that lease first"));
}

absl::Status Tensor::check_trainable() const {
  if (dtype != DType::kByte && !is_gradient()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name(), " is a ", to_string(role), " of dtype ", to_string(dtype),
                   "; only weights of fp32, bf16 or fp16 can be trained"));
}

absl::StatusOr<Segment> check_range(const Tensor& tensor, uint64_t size, uint64_t offset_elements,
                                    uint64_t elements) {
  if (offset_elements <= size) {
    const uint64_t rest = size - offset_elements;
    if (elements == Range::kToEnd) elements = rest;
    if (elements <= rest) return Segment{offset_elements, offset_elements + elements};
  }
  return absl::OutOfRangeError(absl::StrCat(
      tensor.name(), " has ", size, " elements, and the range from ", offset_elements,
      elements == Range::kToEnd ? "" : absl::StrCat(" with ", elements), " goes beyond them"));
}

absl::Status with_names(const absl::Status& status, std::span<const TensorPtr> tensors) {
  std::string subject = tensors.front()->name();
  if (tensors.size() > 1) absl::StrAppend(&subject, ", with ", tensors[1]->name());
  if (tensors.size() > 2) absl::StrAppend(&subject, " and ", tensors.size() - 2, " more");
  if (!tier::is_refusal(status)) return annotate(status, subject);
  return {status.code(), absl::StrCat(subject, tensors.size() > 1 ? ", " : " ", status.message())};
}

}  // namespace spillway::engine
