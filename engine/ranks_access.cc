// Leasing, reading and writing what ranks share.

#include <absl/strings/str_cat.h>

#include "core/checksum.h"
#include "core/status.h"
#include "core/wire.h"
#include "engine/device_access.h"
#include "engine/ranks.h"
#include "engine/state.h"

namespace spillway::engine {
namespace {

class IntoMemory final : public Arrival {
 public:
  IntoMemory(const Slice& slice, std::span<std::byte> bytes)
      : Arrival(slice), begin_(slice.begin), bytes_(bytes) {}

 private:
  absl::Status take(const Slice& part, Fill fill) override {
    fill(part.begin, bytes_.subspan(part.begin - begin_, part.bytes()));
    return absl::OkStatus();
  }

  const uint64_t begin_;
  const std::span<std::byte> bytes_;
};

// That rank's part of the bytes, which start at `begin` of an array.
std::vector<std::byte> own_part(const Spread& spread, int rank, uint64_t begin,
                                std::span<const std::byte> bytes) {
  std::vector<std::byte> own;
  spread.each_run(begin, begin + bytes.size(), [&](int owner, uint64_t at, uint64_t length) {
    const auto run = bytes.subspan(at - begin, length);
    if (owner == rank) own.insert(own.end(), run.begin(), run.end());
  });
  return own;
}

Spread spread_of_array(const Share& state, StateFormat format, size_t array) {
  const Stream stream = state_stream(format, array);
  return state.spread.in_bytes(stream.element_bytes, stream.group_elements);
}

std::string text_of(const Tensor& tensor, Segment range) {
  return absl::StrCat("elements ", range.begin, " to ", range.end, " of ", tensor.name());
}

void count_lease(Tensor& tensor, int change) {
  const MutexLock lock(tensor.mutex);
  tensor.leases.host += change;
}

}  // namespace

class Ranks::SharedBorrowing final : public Borrowing {
 public:
  explicit SharedBorrowing(std::shared_ptr<Ranks> ranks)
      : Borrowing(ranks->core_), ranks_(std::move(ranks)) {}
  ~SharedBorrowing() override {
    inner.reset();
    for (const OpenPtr& open : opens) ranks_->close(open);
    opens.clear();
  }

  std::span<std::byte> bytes(size_t range) const override { return inner->bytes(range); }

  std::vector<OpenPtr> opens;
  std::unique_ptr<Borrowing> inner;

 private:
  const std::shared_ptr<Ranks> ranks_;
};

absl::StatusOr<std::unique_ptr<Borrowing>> Ranks::lease(std::span<const Range> ranges,
                                                        std::optional<DeviceStream> stream) {
  auto borrowing = borrow(ranges, stream);
  if (!stream || !exchange_.on_device() || !absl::IsResourceExhausted(borrowing.status()))
    return borrowing;
  // What has been gathered ahead is pinned there, and may be all that is in the way.
  gatherer_.drop_copies();
  return borrow(ranges, stream);
}

absl::StatusOr<std::unique_ptr<Borrowing>> Ranks::borrow(std::span<const Range> ranges,
                                                         std::optional<DeviceStream> stream) {
  auto borrowing = std::make_unique<SharedBorrowing>(shared_from_this());
  std::vector<Range> of_copies(ranges.begin(), ranges.end());
  std::vector<std::tuple<Open*, Segment, bool>> writes;
  for (Range& range : of_copies) {
    if (!shares(range.tensor)) continue;
    SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr handle, find(range.tensor));
    SPILLWAY_ASSIGN_OR_RETURN(const Segment part,
                              handle->range(range.offset_elements, range.elements));
    SPILLWAY_ASSIGN_OR_RETURN(const OpenPtr opened, open(handle, part, range.access,
                                                         stream ? Tier::kDevice : Tier::kHost));
    borrowing->opens.push_back(opened);
    if (range.access != Access::kRead)
      writes.emplace_back(opened.get(), part, range.same_on_all_ranks);
    const Copy& copy = *opened->copy;
    range = {copy.tensor->id, range.access, part.begin - copy.source.range.begin,
             part.end - part.begin};
  }
  for (const OpenPtr& opened : borrowing->opens) {
    SPILLWAY_RETURN_IF_ERROR(await(*opened));
    if (!stream) opened->copy->bring_down();
  }
  SPILLWAY_ASSIGN_OR_RETURN(borrowing->inner,
                            stream ? DeviceBorrowing::begin(core_, of_copies, *stream)
                                   : HostBorrowing::begin(core_, of_copies));
  const MutexLock lock(mutex_);
  for (const auto& [opened, part, must_agree] : writes) {
    opened->note_written(part);
    opened->must_agree |= must_agree;
  }
  return borrowing;
}

Ranks::OpenPtr Ranks::reopen(const HandlePtr& handle, Segment range) {
  const MutexLock lock(mutex_);
  for (const OpenPtr& open : open_) {
    if (open->handle != handle || open->stale ||
        !open->copy->holds({handle->claim->share, handle->array(), range})) {
      continue;
    }
    ++open->leases;
    return open;
  }
  return nullptr;
}

absl::StatusOr<Ranks::OpenPtr> Ranks::open(const HandlePtr& handle, Segment range, Access access,
                                           Tier tier) {
  if (OpenPtr held = reopen(handle, range)) return held;
  const Copy::Source source{handle->claim->share, handle->array(), range};
  auto opened = std::make_shared<Open>(Open{.handle = handle, .leases = 1});
  if (access == Access::kOverwrite) {
    SPILLWAY_ASSIGN_OR_RETURN(opened->copy, gatherer_.blank(source));
  } else if (handle->tensor->is_gradient()) {
    SPILLWAY_RETURN_IF_ERROR(read_gradient(*handle, range, [&] {
      SPILLWAY_ASSIGN_OR_RETURN(opened->copy, gatherer_.fetch(source));
      return await(*opened);
    }));
  } else {
    SPILLWAY_ASSIGN_OR_RETURN(opened->copy, gatherer_.use(source, tier));
  }
  count_lease(*handle->tensor, 1);
  const MutexLock lock(mutex_);
  return open_.emplace_back(std::move(opened));
}

absl::Status Ranks::await(const Open& open) {
  Stalls stall;
  absl::Status status = gatherer_.await(*open.copy, stall);
  core_->charge(*open.handle->tensor, stall);
  return status;
}

void Ranks::close(const OpenPtr& open) {
  {
    const MutexLock lock(mutex_);
    if (--open->leases > 0) return;
    std::erase(open_, open);
  }
  Handle& handle = *open->handle;
  count_lease(*handle.tensor, -1);
  if (!open->written || (open->must_agree && !exchange_.fail(check_agreement(*open)).ok())) return;
  const Slice slice = handle.share().slice(*open->written, handle.array());
  exchange_.fail(write_with(handle, *open->written, [&] { return send_copy(*open->copy, slice); }))
      .IgnoreError();
}

absl::Status Ranks::check_agreement(const Open& open) {
  const Tensor& tensor = *open.handle->tensor;
  const size_t width = size_of(tensor.dtype);
  const uint64_t step = core_->store->settings().chunk_bytes / width;
  Checksum sum;
  std::vector<std::byte> piece;
  for (uint64_t at = open.written->begin; at < open.written->end; at += step) {
    piece.resize(std::min(step, open.written->end - at) * width);
    SPILLWAY_RETURN_IF_ERROR(
        local_.read(open.copy->tensor->id, piece, at - open.copy->source.range.begin));
    sum.add(piece);
  }
  SPILLWAY_ASSIGN_OR_RETURN(const auto sums, agree("write " + text_of(tensor, *open.written),
                                                   wire::packed(sum.finish())));
  const auto other = std::ranges::find_if(sums, [&](const auto& each) { return each != sums[0]; });
  if (other == sums.end()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "ranks 0 and ", other - sums.begin(), " wrote different values to ", tensor.name(),
      ", of which they have only one. Write the same on every rank, and keep what depends on a "
      "rank's own batch, as an embedding's max_norm does, out of shared tensors"));
}

absl::Status Ranks::use_and_close(const OpenPtr& open, Segment range,
                                  absl::FunctionRef<absl::Status(TensorId, uint64_t)> use) {
  absl::Status status = await(*open);
  if (status.ok()) {
    open->copy->bring_down();
    status = use(open->copy->tensor->id, range.begin - open->copy->source.range.begin);
  }
  close(open);
  return status;
}

void Ranks::prefetch(const Range& range) {
  const auto handle = find(range.tensor);
  if (!handle.ok() || (*handle)->tensor->is_gradient()) return;
  const auto part = (*handle)->range(range.offset_elements, range.elements);
  if (part.ok()) gatherer_.read_ahead({(*handle)->claim->share, Slice::kValues, *part});
}

absl::Status Ranks::read_into(const Tensor& subject, const Slice& slice,
                              std::span<std::byte> bytes) {
  const auto arrival = std::make_shared<IntoMemory>(slice, bytes);
  exchange_.request(arrival);
  Stalls stall;
  absl::Status status = exchange_.await(*arrival, stall);
  core_->charge(subject, stall);
  return status;
}

// The second meeting keeps an owner from clearing the gradient while another rank still reads.
absl::Status Ranks::read_gradient(Handle& gradient, Segment range, Action read) {
  const std::string what = "read " + text_of(*gradient.tensor, range);
  SPILLWAY_RETURN_IF_ERROR(settle(gradient, what, /*writes=*/false));
  return agree(what, empty_note(read())).status();
}

absl::Status Ranks::write_with(Handle& handle, Segment range, Action send_values) {
  const std::string what = "write " + text_of(*handle.tensor, range);
  SPILLWAY_RETURN_IF_ERROR(handle.tensor->is_gradient()
                               ? settle(handle, what, /*writes=*/true)
                               : meet(what, std::string(), handle.tensor.get()).status());
  if (rank_ == 0) SPILLWAY_RETURN_IF_ERROR(exchange_.fail(send_values()));
  {
    const MutexLock lock(mutex_);
    for (const OpenPtr& open : open_) {
      const Segment held = open->copy->source.range;
      open->stale |=
          open->handle.get() == &handle && held.begin < range.end && range.begin < held.end;
    }
  }
  return meet(what, std::string(), handle.tensor.get()).status();
}

absl::Status Ranks::read(TensorId id, std::span<std::byte> bytes, uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr handle, find(id));
  SPILLWAY_ASSIGN_OR_RETURN(const Segment range,
                            handle->range_of_bytes(offset_elements, bytes.size()));
  if (const OpenPtr held = reopen(handle, range)) {
    return use_and_close(held, range,
                         [&](TensorId copy, uint64_t at) { return local_.read(copy, bytes, at); });
  }
  const auto gather = [&] {
    return read_into(*handle->tensor, handle->share().slice(range, handle->array()), bytes);
  };
  return handle->tensor->is_gradient() ? read_gradient(*handle, range, gather) : gather();
}

absl::Status Ranks::write(TensorId id, std::span<const std::byte> bytes, uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr handle, find(id));
  SPILLWAY_ASSIGN_OR_RETURN(const Segment range,
                            handle->range_of_bytes(offset_elements, bytes.size()));
  if (const OpenPtr held = reopen(handle, range)) {
    return use_and_close(held, range, [&](TensorId copy, uint64_t at) {
      SPILLWAY_RETURN_IF_ERROR(local_.write(copy, bytes, at));
      const MutexLock lock(mutex_);
      held->note_written(range);
      return absl::OkStatus();
    });
  }
  return write_with(*handle, range, [&] {
    return send(*handle->tensor, handle->share().slice(range, handle->array()), bytes.data());
  });
}

absl::Status Ranks::read_masters(TensorId id, Slice::Array which, std::span<float> masters,
                                 uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr handle, find(id));
  SPILLWAY_ASSIGN_OR_RETURN(const Segment range, handle->range(offset_elements, masters.size()));
  SPILLWAY_RETURN_IF_ERROR(check_trainable(*handle->tensor));
  return read_into(*handle->tensor, handle->share().slice(range, which),
                   std::as_writable_bytes(masters));
}

absl::Status Ranks::write_masters(TensorId id, std::span<const float> masters,
                                  uint64_t offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const HandlePtr handle, find(id));
  SPILLWAY_ASSIGN_OR_RETURN(const Segment range, handle->range(offset_elements, masters.size()));
  SPILLWAY_RETURN_IF_ERROR(check_trainable(*handle->tensor));
  const Share& share = handle->share();
  const std::vector<std::byte> own = own_part(share.spread.in_bytes(sizeof(float)), rank_,
                                              range.begin * sizeof(float), std::as_bytes(masters));
  const std::string what = "write the masters of " + text_of(*handle->tensor, range);
  SPILLWAY_RETURN_IF_ERROR(agree(what, std::string()).status());
  const std::span values(reinterpret_cast<const float*>(own.data()), own.size() / sizeof(float));
  return agree(what, empty_note(local_.write_masters(id, values, share.own(range, rank_).begin)))
      .status();
}

absl::Status Ranks::read_state(StateId id, size_t array, std::span<std::byte> bytes,
                               uint64_t offset_bytes) {
  SPILLWAY_ASSIGN_OR_RETURN(const SharePtr state, find(id));
  SPILLWAY_ASSIGN_OR_RETURN(const StateSummary summary, local_.summarize(id));
  const Spread spread = spread_of_array(*state, summary.format, array);
  if (array > (summary.amsgrad ? 2 : 1) || offset_bytes > spread.size ||
      bytes.size() > spread.size - offset_bytes) {
    return no_such_array(state->tensor->name(), array, offset_bytes, bytes.size());
  }
  return read_into(*state->tensor,
                   {state->serial, Slice::kState + array, offset_bytes, offset_bytes + bytes.size(),
                    spread.block},
                   bytes);
}

absl::Status Ranks::write_state(StateId id, const StateSummary& summary,
                                std::span<const std::span<const std::byte>> arrays,
                                std::optional<uint64_t> offset_elements) {
  SPILLWAY_ASSIGN_OR_RETURN(const SharePtr state, find(id));
  const std::string name = state->tensor->name();
  const std::string what = absl::StrCat("write the state of ", name, " at step ", summary.steps);
  const auto range = range_of_arrays(name, state->spread.size, summary, arrays, offset_elements);
  SPILLWAY_RETURN_IF_ERROR(agree(what, empty_note(range.status())).status());
  std::vector<std::vector<std::byte>> own;
  own.reserve(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    own.push_back(own_part(spread_of_array(*state, summary.format, i), rank_,
                           state_stream(summary.format, i).bytes_of(range->begin), arrays[i]));
  }
  const std::vector<std::span<const std::byte>> views(own.begin(), own.end());
  const uint64_t offset = state->own(*range, rank_).begin;
  return agree(what, empty_note(local_.write_state(id, summary, views, offset))).status();
}

}  // namespace spillway::engine
