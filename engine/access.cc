#include "engine/access.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cstring>

#include "core/status.h"
#include "engine/device_tier.h"
#include "engine/gradients.h"
#include "engine/state.h"
#include "optim/compact_reference.h"
#include "tier/refusal.h"

namespace spillway::engine {
namespace {

// The bottom half of a bf16 master means nothing beside another top half, so it has to be cleared
// where a caller changes the weight. An fp16 master is whole, and the kernel sees the mismatch.
bool has_split_master(Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  return tensor.trained && tensor.dtype == DType::kBFloat16;
}

Stream master_of(const Core& core, Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  return {tensor.master, optim::master_bytes(tensor.dtype, core.state_format()), Access::kWrite,
          core.prefetcher.next_step()};
}

// The piece's first stream is the weights, and its second their masters.
void forget_changed(const Core& core, const uint16_t* before, const Piece& piece) {
  const uint16_t* const weights = piece.as<uint16_t>(0);
  core.state_format() == StateFormat::kExact
      ? optim::forget_changed(before, weights, piece.as<uint16_t>(1), piece.elements)
      : optim::forget_changed(before, weights, piece.as<uint8_t>(1), piece.elements);
}

}  // namespace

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
  BufferPtr before;
  if (range.access != Access::kRead && has_split_master(tensor)) {
    before = core_->store->make_buffer(Role::kGradient, elements * width, tensor.label);
    const Tick now = core_->prefetcher.now();
    SPILLWAY_RETURN_IF_ERROR(
        core_->sweep(tensor,
                     {Stream{before, width, Access::kOverwrite, now},
                      Stream{tensor.values, width, Access::kRead, now, segment.begin}},
                     {0, elements}, [&](const Piece& piece) {
                       std::memcpy(piece.data[0], piece.data[1], piece.elements * width);
                     }));
  }
  ++tensor.leases.host;
  if (range.access != Access::kRead) {
    ++tensor.leases.host_writers;
    core_->invalidate_replica(tensor);
  }
  loans_.push_back({found, segment, range.access, std::move(before)});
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
  if (!pin_) return;
  if (tensor.is_gradient()) note_gradient_written(tensor);
  if (!loan.before) return;

  Streams streams = {core_->stream_of(tensor, Access::kRead), master_of(*core_, tensor),
                     Stream{loan.before, sizeof(uint16_t), Access::kRead, core_->prefetcher.now()}};
  streams[0].offset_elements = streams[1].offset_elements = loan.range.begin;
  core_->pipeline.fail(core_->sweep(
      tensor, streams, {0, loan.range.end - loan.range.begin},
      [&](const Piece& piece) { forget_changed(*core_, piece.as<uint16_t>(2), piece); }));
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
  const bool split = has_split_master(tensor);
  const size_t width = size_of(tensor.dtype);
  const Streams streams = {core.stream_of(tensor, split ? Access::kWrite : Access::kOverwrite),
                           split ? master_of(core, tensor) : Stream{}};
  std::vector<uint16_t> before;  // the caller's bytes need not be aligned
  return core.sweep(tensor, streams, range, [&](const Piece& piece) {
    if (split) before.assign(piece.as<uint16_t>(0), piece.as<uint16_t>(0) + piece.elements);
    std::memcpy(piece.data[0], bytes + (piece.first - range.begin) * width, piece.elements * width);
    if (split) forget_changed(core, before.data(), piece);
  });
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

absl::Status read_masters(Core& core, Tensor& tensor, Segment range, float* masters) {
  if (tensor.dtype == DType::kByte) {
    return absl::InvalidArgumentError(tensor.name() + " holds bytes, which have no masters");
  }
  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(check_one_tier(tensor, Tier::kHost, Access::kRead));
  SPILLWAY_RETURN_IF_ERROR(make_current(core, tensor, Access::kRead, range.end));
  Streams streams = {core.stream_of(tensor, Access::kRead)};
  if (tensor.trained) (streams[1] = master_of(core, tensor)).access = Access::kRead;
  const bool exact = core.state_format() == StateFormat::kExact;
  return core.sweep(tensor, streams, range, [&](const Piece& piece) {
    const optim::AdamArrays wide{
        .weight_dtype = tensor.dtype, .weight = piece.data[0], .master = piece.data[1]};
    const optim::CompactArrays narrow{
        .weight_dtype = tensor.dtype, .weight = piece.data[0], .master = piece.data[1]};
    float* const out = masters + (piece.first - range.begin);
    for (size_t i = 0; i < piece.elements; ++i) {
      out[i] = piece.data[1] == nullptr ? optim::load_element(tensor.dtype, piece.data[0], i)
               : exact                  ? optim::reference::load_master(wide, i)
                                        : optim::reference::load_master(narrow, i);
    }
  });
}

absl::Status write_masters(Core& core, Tensor& tensor, Segment range, const float* masters) {
  if (size_of(tensor.dtype) != sizeof(uint16_t) || tensor.is_gradient()) return absl::OkStatus();
  SPILLWAY_RETURN_IF_ERROR(make_trainable(core, tensor));
  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(check_unleased(tensor));
  SPILLWAY_RETURN_IF_ERROR(make_current(core, tensor, Access::kRead));
  tensor.trained = true;
  const bool exact = core.state_format() == StateFormat::kExact;
  const Streams streams = {core.stream_of(tensor, Access::kRead), master_of(core, tensor)};
  return core.sweep(tensor, streams, range, [&](const Piece& piece) {
    const float* const given = masters + (piece.first - range.begin);
    if (tensor.dtype == DType::kFloat16) {
      std::copy_n(given, piece.elements, piece.as<float>(1));
      return;
    }
    for (size_t i = 0; i < piece.elements; ++i) {
      const auto [weight, remainder] = optim::split_master(given[i]);
      const uint16_t low = weight == piece.as<uint16_t>(0)[i] ? remainder : 0;
      if (exact) {
        piece.as<uint16_t>(1)[i] = low;
      } else {
        piece.as<uint8_t>(1)[i] = static_cast<uint8_t>(low >> 8);
      }
    }
  });
}

}  // namespace spillway::engine
