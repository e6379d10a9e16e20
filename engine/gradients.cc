#include "engine/gradients.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <numeric>

#include "core/status.h"
#include "core/team.h"
#include "optim/gradient.h"

namespace spillway::engine {
namespace {

constexpr size_t kSliceElements = Manner{}.piece_elements;

Piece slice_of(Piece piece, const Streams& streams, size_t start) {
  for (size_t i = 0; i < kMaxStreams; ++i) {
    if (streams[i].buffer) piece.data[i] += streams[i].bytes_of(start);
  }
  return {piece.first + start, std::min(kSliceElements, piece.elements - start), piece.data};
}

// Runs `edit` on each piece of the first stream, whose values are of that dtype.
absl::Status rewrite(Core& core, Tensor& tensor, DType dtype, const Streams& streams, Visit edit)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  const auto edit_and_square = [&](const Piece& piece, double* sums) {
    edit(piece);
    optim::square_blocks(sums, {dtype, piece.data[0]}, piece.elements);
  };
  Rewrite rewrite(core, tensor, streams);
  Stalls stall;
  while (const std::optional<Segment> segment = rewrite.next())
    rewrite.edit(*segment, edit_and_square, stall);
  core.charge(tensor, stall);
  return rewrite.finish();
}

// One micro-batch is exact in its own dtype, so the fp32 sum starts with the second. Returns the
// values that a new sum has to be given, or no stream.
Stream begin_sum(Core& core, Tensor& tensor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  if (!tensor.values || tensor.gradient.sum || tensor.dtype == DType::kFloat32 ||
      !core.store->settings().config.accumulate_in_fp32) {
    return {};
  }
  tensor.gradient.sum =
      core.store->make_buffer(Role::kGradient, tensor.elements * sizeof(float), tensor.label);
  return core.stream_of(tensor, Access::kRead);
}

// Extends the sum of squares to `end`, which ends the tensor or a block of the sum.
absl::Status add_squares_up_to(Core& core, Tensor& tensor, const StoredGradient& stored,
                               uint64_t end) ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  double squares = tensor.gradient.squares;
  SPILLWAY_RETURN_IF_ERROR(core.sweep(
      tensor, {stored.stream}, {tensor.gradient.squared_elements, end}, [&](const Piece& piece) {
        squares = optim::add_squares(squares, {stored.dtype, piece.data[0]}, piece.elements);
      }));
  tensor.gradient.squares = squares;
  tensor.gradient.squared_elements = end;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Tensor>> find_gradient(const Core& core, TensorId id) {
  SPILLWAY_ASSIGN_OR_RETURN(auto tensor, core.find(id));
  if (tensor->is_gradient() && tensor->dtype != DType::kByte) return tensor;
  return absl::InvalidArgumentError(
      absl::StrCat(tensor->name(), " is not a gradient; use the id that add_gradient returned"));
}

absl::StatusOr<std::shared_ptr<Tensor>> present_gradient(Core& core, const Parameter& parameter) {
  if (parameter.gradient == TensorId::kNone) return nullptr;
  SPILLWAY_ASSIGN_OR_RETURN(auto found, find_gradient(core, parameter.gradient));
  Tensor& gradient = *found;
  const GradientLock lock(core, gradient);
  SPILLWAY_RETURN_IF_ERROR(lock.status());
  return gradient.gradient.present ? found : nullptr;
}

absl::Status check_whole(const Tensor& gradient, uint64_t elements, size_t bytes) {
  const uint64_t wanted = elements * size_of(gradient.dtype);
  if (bytes == wanted) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(gradient.name(), " takes ", wanted, " bytes of ",
                                                 to_string(gradient.dtype), ", and was given ",
                                                 bytes));
}

StoredGradient stored_gradient(Core& core, Tensor& tensor, Access access) {
  if (!tensor.gradient.sum && !tensor.values) {
    tensor.values = core.store->make_buffer(Role::kGradient, tensor.bytes(), tensor.label);
  }
  Stream stream = core.stream_of(tensor, access);
  if (!tensor.gradient.sum) return {tensor.dtype, stream};
  return {DType::kFloat32, {tensor.gradient.sum, sizeof(float), access, stream.next_use}};
}

Rewrite::Rewrite(Core& core, Tensor& tensor, const Streams& streams)
    : core_(core),
      tensor_(tensor),
      streams_(streams),
      sums_(divide_up(tensor.elements, optim::kSumBlockElements)),
      ahead_(*core.store, core.prefetcher, streams_, {0, tensor.elements}) {}

std::optional<Segment> Rewrite::next() {
  const MutexLock lock(mutex_);
  return status_.ok() ? ahead_.next() : std::nullopt;
}

void Rewrite::edit(Segment segment, Edit edit, Stalls& stalls) {
  const auto visit = [&](const Piece& piece) {
    Team::share(divide_up(piece.elements, kSliceElements), [&](size_t index) {
      const Piece slice = slice_of(piece, streams_, index * kSliceElements);
      edit(slice, &sums_[slice.first / optim::kSumBlockElements]);
    });
  };
  const absl::Status status =
      visit_segment(*core_.store, streams_, segment, stalls, visit, {.piece_elements = SIZE_MAX});
  if (!status.ok()) fail(annotate(status, tensor_.name()));
}

void Rewrite::fail(const absl::Status& status) {
  const MutexLock lock(mutex_);
  status_.Update(status);
}

absl::Status Rewrite::finish() {
  Gradient& gradient = tensor_.gradient;
  gradient.damage = status_;
  gradient.squares = std::accumulate(sums_.begin(), sums_.end(), 0.0);
  gradient.squared_elements = gradient.written_elements = tensor_.elements;
  if (gradient.sum) tensor_.values = nullptr;
  return gradient.damage;
}

absl::StatusOr<Addition::Target> Addition::prepare(Core& core, Tensor& tensor, bool is_use) {
  Gradient& gradient = tensor.gradient;
  SPILLWAY_RETURN_IF_ERROR(core.await_updates(tensor));
  SPILLWAY_RETURN_IF_ERROR(apply_scale(core, tensor));
  gradient.present = true;

  const bool first = !tensor.values && !gradient.sum;
  const Stream narrow = begin_sum(core, tensor);
  StoredGradient target =
      stored_gradient(core, tensor, first || narrow.buffer ? Access::kOverwrite : Access::kWrite);
  const Use use{
      .buffer = target.stream.buffer, .access = target.stream.access, .sweep_follows = true};
  target.stream.next_use = is_use ? core.prefetcher.use(tensor.subject, use)
                                  : core.prefetcher.describe_last_use(tensor.subject, use);
  return Target{{target.stream, narrow}, target.dtype, first};
}

void Addition::add(Segment segment, const std::byte* values, Stalls& stalls) {
  const auto add_piece = [&](const Piece& piece, double* sums) {
    const optim::ConstValues addend{dtype_,
                                    values + (piece.first - segment.begin) * size_of(dtype_)};
    if (first_) return optim::square_blocks(sums, addend, piece.elements, piece.data[0]);
    const optim::Values sum{sum_dtype_, piece.data[0]};
    if (piece.data[1] != nullptr) optim::convert(sum, {dtype_, piece.data[1]}, piece.elements);
    optim::accumulate(sum, addend, piece.elements);
    optim::square_blocks(sums, {sum_dtype_, piece.data[0]}, piece.elements);
  };
  edit(segment, add_piece, stalls);
}

absl::Status accumulate(Core& core, Tensor& tensor, const std::byte* values) {
  SPILLWAY_ASSIGN_OR_RETURN(const auto target, Addition::prepare(core, tensor, /*is_use=*/true));
  Addition addition(core, tensor, target);
  Stalls stall;
  while (const std::optional<Segment> segment = addition.next()) {
    addition.add(*segment, values + segment->begin * size_of(tensor.dtype), stall);
  }
  core.charge(tensor, stall);
  return addition.finish();
}

absl::Status accumulate_part(Core& core, Tensor& tensor, Segment range, const std::byte* values) {
  Gradient& gradient = tensor.gradient;
  SPILLWAY_RETURN_IF_ERROR(core.await_updates(tensor));
  SPILLWAY_RETURN_IF_ERROR(apply_scale(core, tensor));
  gradient.present = true;

  const DType dtype = tensor.dtype;
  const bool first = range.begin >= gradient.written_elements;
  if (const Stream narrow = first ? Stream{} : begin_sum(core, tensor); narrow.buffer) {
    const Stream wide = stored_gradient(core, tensor, Access::kOverwrite).stream;
    SPILLWAY_RETURN_IF_ERROR(
        rewrite(core, tensor, DType::kFloat32, {wide, narrow}, [&](const Piece& piece) {
          optim::convert({DType::kFloat32, piece.data[0]}, {dtype, piece.data[1]}, piece.elements);
        }));
  }
  StoredGradient target =
      stored_gradient(core, tensor, first ? Access::kOverwrite : Access::kWrite);
  target.stream.next_use = core.prefetcher.latest_next_use();
  if (gradient.sum) tensor.values = nullptr;
  if (range.begin < gradient.squared_elements) gradient.squares = 0, gradient.squared_elements = 0;
  gradient.written_elements = std::max(gradient.written_elements, range.end);

  // While the parts follow each other, each segment is squared before it can leave the cache.
  constexpr uint64_t kBlock = optim::kSumBlockElements;
  const bool follows = range.begin < gradient.squared_elements + kBlock;
  const Streams streams = {target.stream};
  target.stream.access = Access::kRead;
  ReadAhead ahead(*core.store, core.prefetcher, streams, range);
  for (std::optional<Segment> segment; gradient.damage.ok() && (segment = ahead.next());) {
    gradient.damage = core.sweep(tensor, streams, *segment, [&](const Piece& piece) {
      (first ? optim::convert : optim::accumulate)(
          {target.dtype, piece.data[0]},
          {dtype, values + (piece.first - range.begin) * size_of(dtype)}, piece.elements);
    });
    if (!follows || !gradient.damage.ok()) continue;
    const uint64_t end = segment->end;
    gradient.damage = add_squares_up_to(core, tensor, target,
                                        end == tensor.elements ? end : end / kBlock * kBlock);
  }
  return gradient.damage;
}

void reset_gradient(Tensor& tensor, bool present) {
  tensor.values = nullptr;
  tensor.gradient = {.present = present, .squared_elements = tensor.elements};
  tensor.updates.clear();
}

absl::Status apply_scale(Core& core, Tensor& tensor) {
  SPILLWAY_RETURN_IF_ERROR(tensor.gradient.damage);
  if (tensor.gradient.scale == 1) return absl::OkStatus();
  SPILLWAY_RETURN_IF_ERROR(core.await_updates(tensor));
  const float scale = std::exchange(tensor.gradient.scale, 1.0F);
  const StoredGradient stored = stored_gradient(core, tensor, Access::kWrite);
  return rewrite(core, tensor, stored.dtype, {stored.stream}, [&](const Piece& piece) {
    optim::scale({stored.dtype, piece.data[0]}, scale, piece.elements);
  });
}

absl::StatusOr<double> sum_of_squares(Core& core, Tensor& tensor) {
  SPILLWAY_RETURN_IF_ERROR(tensor.gradient.damage);
  if (tensor.gradient.squared_elements < tensor.elements) {
    const StoredGradient stored = stored_gradient(core, tensor, Access::kRead);
    SPILLWAY_RETURN_IF_ERROR(add_squares_up_to(core, tensor, stored, tensor.elements));
  }
  return tensor.gradient.squares;
}

absl::Status reveal_gradient(Core& core, Tensor& tensor) {
  SPILLWAY_RETURN_IF_ERROR(apply_scale(core, tensor));
  const Stream stored = stored_gradient(core, tensor, Access::kRead).stream;
  if (tensor.values) return absl::OkStatus();

  const DType dtype = tensor.dtype;
  const Stream rounded{core.store->make_buffer(Role::kGradient, tensor.bytes(), tensor.label),
                       size_of(dtype), Access::kOverwrite, core.prefetcher.now()};
  SPILLWAY_RETURN_IF_ERROR(
      core.sweep(tensor, {rounded, stored}, {0, tensor.elements}, [&](const Piece& piece) {
        optim::convert({dtype, piece.data[0]}, {DType::kFloat32, piece.data[1]}, piece.elements);
      }));
  tensor.values = rounded.buffer;
  return absl::OkStatus();
}

void note_gradient_written(Tensor& tensor) {
  tensor.gradient = {.present = true, .written_elements = tensor.elements};
}

}  // namespace spillway::engine
