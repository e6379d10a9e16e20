#include "engine/train/gradients.h"

#include <numeric>

#include "core/borrowed_threads.h"
#include "core/status.h"
#include "optim/gradient.h"

namespace spillway::engine {
namespace {

constexpr uint64_t kBlockElements = optim::kSumBlockElements;
constexpr uint64_t kSliceElements = tier::ScanOptions{}.piece_elements;

Segment overlap(Segment a, Segment b) {
  const uint64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

}  // namespace

// One pass over some of a gradient's values.
struct Gradients::Change {
  // Changes those elements of a piece. `addend` has the values from element `addend_first` on.
  // Unless `sums` is null, it gets the squares of each block that the elements touch.
  void apply(const Piece& piece, Segment slice, const std::byte* addend, uint64_t addend_first,
             double* sums) const {
    const auto target = [&](uint64_t element) {
      return piece.data[0] + static_cast<int64_t>(element - piece.first) *
                                 static_cast<int64_t>(size_of(stored_dtype));
    };
    if (piece.data[1] != nullptr) {
      optim::convert({stored_dtype, target(slice.begin)},
                     {own_dtype, piece.data[1] + (slice.begin - piece.first) * size_of(own_dtype)},
                     slice.size());
    }
    if (scale != 1) optim::scale({stored_dtype, target(slice.begin)}, scale, slice.size());
    // A block lies in one chunk, so its start is pinned even if it comes before the piece.
    const uint64_t block_begin = slice.begin / kBlockElements * kBlockElements;
    if (const Segment part = overlap(slice, added); part.size() > 0) {
      const optim::ConstValues given{own_dtype,
                                     addend + (part.begin - addend_first) * size_of(own_dtype)};
      if (replaces && sums != nullptr && block_begin == part.begin)
        return optim::square_blocks(sums, given, part.size(), target(part.begin));
      (replaces ? optim::convert : optim::accumulate)({stored_dtype, target(part.begin)}, given,
                                                      part.size());
    }
    if (sums != nullptr)
      optim::square_blocks(sums, {stored_dtype, target(block_begin)}, slice.end - block_begin);
  }

  // The stored values, and then the 16-bit ones from which a new fp32 sum starts, if any.
  Operands operands;
  DType stored_dtype = DType::kFloat32;
  DType own_dtype = DType::kFloat32;
  Segment range;
  float scale = 1;
  Segment added;
  bool replaces = false;  // the added elements have no values yet
};

absl::StatusOr<bool> Gradients::is_present(const Tensor& tensor) const {
  SPILLWAY_RETURN_IF_ERROR(copies_.await_downloads(tensor));
  const MutexLock lock(tensor.mutex);
  SPILLWAY_RETURN_IF_ERROR(tensor.check_unleased());
  return tensor.gradient.present;
}

Gradients::Stored Gradients::stored(Tensor& tensor, Access access) {
  if (!tensor.gradient.sum && !tensor.values)
    tensor.values = store_.make_buffer(Role::kGradient, tensor.bytes(), tensor.label);
  Operand values = copies_.values_of(tensor, access);
  if (!tensor.gradient.sum) return {tensor.dtype, std::move(values)};
  return {DType::kFloat32, {tensor.gradient.sum, sizeof(float), access, values.next_use}};
}

// One micro-batch is exact in its own dtype, so the fp32 sum starts with the second. Returns the
// values that a new sum has to be given, or an operand without a buffer.
Operand Gradients::begin_sum(Tensor& tensor) {
  if (!tensor.values || tensor.gradient.sum || tensor.dtype == DType::kFloat32 ||
      !store_.settings().config.accumulate_in_fp32) {
    return {};
  }
  tensor.gradient.sum =
      store_.make_buffer(Role::kGradient, tensor.elements * sizeof(float), tensor.label);
  return copies_.values_of(tensor, Access::kRead);
}

absl::Status Gradients::accumulate(Tensor& tensor, Segment range, tier::ValueSource& values,
                                   Recording recording) {
  SPILLWAY_RETURN_IF_ERROR(await_readers(tensor));
  SPILLWAY_RETURN_IF_ERROR(apply_scale(tensor));
  return add(tensor, range, tensor.dtype, values, recording);
}

absl::Status Gradients::replace(Tensor& tensor, DType dtype, tier::ValueSource& sum) {
  SPILLWAY_RETURN_IF_ERROR(await_readers(tensor));
  const uint64_t added_elements = tensor.gradient.added_elements;
  reset(tensor, /*present=*/true);
  tensor.gradient.added_elements = added_elements;
  if (dtype != tensor.dtype) {
    tensor.gradient.sum =
        store_.make_buffer(Role::kGradient, tensor.elements * sizeof(float), tensor.label);
  }
  return add(tensor, {0, tensor.elements}, dtype, sum, Recording::kRecordedAlready);
}

absl::Status Gradients::add(Tensor& tensor, Segment range, DType dtype, tier::ValueSource& values,
                            Recording recording) {
  tensor.gradient.present = true;
  const bool replaces = range.begin >= tensor.gradient.written_elements;
  const Operand narrow = replaces ? Operand{} : begin_sum(tensor);
  auto [stored_dtype, target] =
      stored(tensor, replaces || narrow.buffer ? Access::kOverwrite : Access::kWrite);
  const Use use{.extent = tier::whole(target.buffer, target.access), .scan_follows = true};
  const Schedule::Next next = recording == Recording::kAsUse ? schedule_.use(tensor.use_key, use)
                              : recording == Recording::kNone
                                  ? schedule_.next_without_record(tensor.bytes())
                                  : schedule_.describe_last_use(tensor.use_key, use);
  target.next_use = next.rank;
  const Change change{.operands = {target, narrow},
                      .stored_dtype = stored_dtype,
                      .own_dtype = dtype,
                      .range = narrow.buffer ? Segment{0, tensor.elements} : range,
                      .added = range,
                      .replaces = replaces};
  SPILLWAY_RETURN_IF_ERROR(rewrite(tensor, change, values));
  note_added(tensor, range.size(), next.use);
  return absl::OkStatus();
}

absl::Status Gradients::await_readers(Tensor& tensor) {
  lookahead_.withdraw(tensor);
  return copies_.await_updates(tensor);
}

void Gradients::note_added(Tensor& tensor, uint64_t elements, Tick next_use) {
  tensor.gradient.added_elements += elements;
  const BufferPtr& sum = tensor.gradient.sum;
  if (tensor.leases.host_writers + tensor.leases.device_writers > 0) return;
  lookahead_.offer(tensor, {sum ? sum : tensor.values, sum ? sizeof(float) : size_of(tensor.dtype),
                            Access::kRead, next_use});
}

absl::Status Gradients::apply_scale(Tensor& tensor) {
  SPILLWAY_RETURN_IF_ERROR(tensor.gradient.damage);
  if (tensor.gradient.scale == 1) return absl::OkStatus();
  SPILLWAY_RETURN_IF_ERROR(tensor.check_unleased());
  SPILLWAY_RETURN_IF_ERROR(await_readers(tensor));
  const auto [dtype, target] = stored(tensor, Access::kWrite);
  tier::HostValues none(nullptr, 0);
  return rewrite(tensor,
                 {.operands = {target},
                  .stored_dtype = dtype,
                  .range = {0, tensor.elements},
                  .scale = std::exchange(tensor.gradient.scale, 1.0F)},
                 none);
}

// The source's threads each take a segment at a time, and share its slices with borrowed threads.
absl::Status Gradients::rewrite(Tensor& tensor, const Change& change, tier::ValueSource& values) {
  Gradient& gradient = tensor.gradient;
  const Segment range = change.range;
  if (range.begin < gradient.squared_elements) gradient.squares = 0, gradient.squared_elements = 0;
  // The sum of squares can only be extended, so a part that leaves a gap is measured later.
  const uint64_t first_block = range.begin / kBlockElements;
  const bool measures =
      range.size() > 0 && first_block * kBlockElements == gradient.squared_elements;
  absl::InlinedVector<double, 32> sums(measures ? divide_up(range.end, kBlockElements) - first_block
                                                : 0);

  Mutex mutex(LockLevel::kRewrite);
  tier::Segments segments(store_, change.operands, range);
  absl::Status status;
  const auto next = [&](const absl::Status& last) {
    const MutexLock lock(mutex);
    status.Update(last);
    return status.ok() ? segments.next() : std::nullopt;
  };
  const auto change_segment = [&](tier::ValueSource& source, Segment segment, Stalls& stall) {
    const Segment added = overlap(segment, change.added);
    const size_t width = size_of(change.own_dtype);
    const std::byte* addend = nullptr;
    if (added.size() > 0) {
      SPILLWAY_ASSIGN_OR_RETURN(addend, source.fetch(added.begin * width, added.size() * width));
    }
    const auto visit = [&](const Piece& piece) {
      const Segment all{piece.first, piece.first + piece.elements};
      const uint64_t first_slice = all.begin / kSliceElements;
      BorrowedThreads::share(divide_up(all.end, kSliceElements) - first_slice, [&](size_t index) {
        const uint64_t begin = (first_slice + index) * kSliceElements;
        const Segment slice = overlap(all, {begin, begin + kSliceElements});
        change.apply(piece, slice, addend, added.begin,
                     measures ? &sums[slice.begin / kBlockElements - first_block] : nullptr);
      });
    };
    const absl::Status visited = tier::visit_segment(store_, change.operands, segment, stall, visit,
                                                     {.piece_elements = SIZE_MAX});
    return visited.ok() ? visited : annotate(visited, tensor.name());
  };
  values.share([&](tier::ValueSource& source) {
    Stalls stall;
    absl::Status last;
    while (const std::optional<Segment> segment = next(last))
      last = change_segment(source, *segment, stall);
    copies_.charge(tensor, stall);
  });

  if (measures) {
    const bool whole_blocks = range.end == tensor.elements || range.end % kBlockElements == 0;
    gradient.squares =
        std::accumulate(sums.begin(), sums.end() - (whole_blocks ? 0 : 1), gradient.squares);
    gradient.squared_elements =
        whole_blocks ? range.end : range.end / kBlockElements * kBlockElements;
  }
  gradient.written_elements = std::max(gradient.written_elements, range.end);
  if (gradient.sum) tensor.values = nullptr;
  return gradient.damage = status;
}

absl::StatusOr<double> Gradients::sum_of_squares(Tensor& tensor) {
  Gradient& gradient = tensor.gradient;
  SPILLWAY_RETURN_IF_ERROR(gradient.damage);
  if (gradient.squared_elements == tensor.elements) return gradient.squares;
  const Stored own = stored(tensor, Access::kRead);
  double squares = gradient.squares;
  SPILLWAY_RETURN_IF_ERROR(copies_.scan(
      tensor, {own.operand}, {gradient.squared_elements, tensor.elements}, [&](const Piece& piece) {
        squares = optim::add_squares(squares, {own.dtype, piece.data[0]}, piece.elements);
      }));
  gradient.squared_elements = tensor.elements;
  return gradient.squares = squares;
}

absl::Status Gradients::reveal(Tensor& tensor) {
  SPILLWAY_RETURN_IF_ERROR(apply_scale(tensor));
  const Operand sum = stored(tensor, Access::kRead).operand;
  if (tensor.values) return absl::OkStatus();

  const DType dtype = tensor.dtype;
  const Operand rounded{store_.make_buffer(Role::kGradient, tensor.bytes(), tensor.label),
                        size_of(dtype), Access::kOverwrite, schedule_.now()};
  SPILLWAY_RETURN_IF_ERROR(
      copies_.scan(tensor, {rounded, sum}, {0, tensor.elements}, [&](const Piece& piece) {
        optim::convert({dtype, piece.data[0]}, {DType::kFloat32, piece.data[1]}, piece.elements);
      }));
  tensor.values = rounded.buffer;
  return absl::OkStatus();
}

void Gradients::reset(Tensor& tensor, bool present) {
  tensor.values = nullptr;
  tensor.gradient = {.present = present, .squared_elements = tensor.elements};
  tensor.updates.clear();
}

void Gradients::note_written(Tensor& tensor) {
  tensor.gradient = {.present = true,
                     .written_elements = tensor.elements,
                     .added_elements = tensor.gradient.added_elements};
}

}  // namespace spillway::engine
