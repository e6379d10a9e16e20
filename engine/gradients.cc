#include "engine/gradients.h"

#include "core/status.h"
#include "optim/gradient.h"

namespace spillway::engine {
namespace {

// Runs `edit` on each piece of the first stream and sums the squares that it leaves there. A
// failure half way leaves values that mean nothing.
absl::Status rewrite(Core& core, Tensor& tensor, DType dtype, const Streams& streams, Visit edit)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(tensor.mutex) {
  double squares = 0;
  Gradient& gradient = tensor.gradient;
  gradient.damage = core.sweep(tensor, streams, {0, tensor.elements}, [&](const Piece& piece) {
    edit(piece);
    squares = optim::add_squares(squares, {dtype, piece.data[0]}, piece.elements);
  });
  gradient.squares = squares;
  if (gradient.sum) tensor.values = nullptr;
  return gradient.damage;
}

}  // namespace

StoredGradient stored_gradient(Core& core, Tensor& tensor, Access access) {
  if (!tensor.gradient.sum && !tensor.values) {
    tensor.values = core.store->make_buffer(Role::kGradient, tensor.bytes());
  }
  Stream stream = core.stream_of(tensor, access);
  if (!tensor.gradient.sum) return {tensor.dtype, stream};
  return {DType::kFloat32, {tensor.gradient.sum, sizeof(float), access, stream.next_use}};
}

absl::Status accumulate(Core& core, Tensor& tensor, Source values, bool is_use) {
  Gradient& gradient = tensor.gradient;
  SPILLWAY_RETURN_IF_ERROR(core.await_updates(tensor));
  SPILLWAY_RETURN_IF_ERROR(apply_scale(core, tensor));
  gradient.present = true;

  // One micro-batch is exact in its own dtype, so the fp32 sum starts with the second.
  const bool first = !tensor.values && !gradient.sum;
  const bool widen = !first && !gradient.sum && tensor.dtype != DType::kFloat32 &&
                     core.store->settings().config.accumulate_in_fp32;
  Stream narrow;
  if (widen) {
    narrow = core.stream_of(tensor, Access::kRead);
    gradient.sum = core.store->make_buffer(Role::kGradient, tensor.elements * sizeof(float));
  }
  StoredGradient target =
      stored_gradient(core, tensor, first || widen ? Access::kOverwrite : Access::kWrite);
  const Use use{target.stream.buffer, target.stream.access};
  target.stream.next_use = is_use ? core.prefetcher.use(tensor.subject, use)
                                  : core.prefetcher.describe_last_use(tensor.subject, use);

  const DType dtype = tensor.dtype;
  return rewrite(core, tensor, target.dtype, {target.stream, narrow}, [&](const Piece& piece) {
    const optim::Values sum{target.dtype, piece.data[0]};
    const optim::ConstValues addend{dtype, values(piece.first * size_of(dtype))};
    if (widen) optim::convert(sum, {dtype, piece.data[1]}, piece.elements);
    (first ? optim::convert : optim::accumulate)(sum, addend, piece.elements);
  });
}

void reset_gradient(Tensor& tensor, bool present) {
  tensor.values = nullptr;
  tensor.gradient = {.present = present, .squares = 0.0};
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
  if (tensor.gradient.squares) return *tensor.gradient.squares;
  const StoredGradient stored = stored_gradient(core, tensor, Access::kRead);
  double squares = 0;
  SPILLWAY_RETURN_IF_ERROR(
      core.sweep(tensor, {stored.stream}, {0, tensor.elements}, [&](const Piece& piece) {
        squares = optim::add_squares(squares, {stored.dtype, piece.data[0]}, piece.elements);
      }));
  return tensor.gradient.squares.emplace(squares);
}

absl::Status reveal_gradient(Core& core, Tensor& tensor) {
  SPILLWAY_RETURN_IF_ERROR(apply_scale(core, tensor));
  const Stream stored = stored_gradient(core, tensor, Access::kRead).stream;
  if (tensor.values) return absl::OkStatus();

  const DType dtype = tensor.dtype;
  const Stream rounded{core.store->make_buffer(Role::kGradient, tensor.bytes()), size_of(dtype),
                       Access::kOverwrite, core.prefetcher.now()};
  SPILLWAY_RETURN_IF_ERROR(
      core.sweep(tensor, {rounded, stored}, {0, tensor.elements}, [&](const Piece& piece) {
        optim::convert({dtype, piece.data[0]}, {DType::kFloat32, piece.data[1]}, piece.elements);
      }));
  tensor.values = rounded.buffer;
  return absl::OkStatus();
}

void note_gradient_written(Tensor& tensor) { tensor.gradient = {.present = true}; }

}  // namespace spillway::engine
