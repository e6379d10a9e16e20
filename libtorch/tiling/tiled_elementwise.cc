// Element-wise operations on tensors that are used in tiles.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <deque>

#include "libtorch/storage/adoption.h"
#include "libtorch/storage/reordering.h"
#include "libtorch/tiling/pattern.h"
#include "libtorch/tiling/schemas.h"
#include "libtorch/tiling/tiled_autograd.h"
#include "libtorch/tiling/tiled_operands.h"
#include "libtorch/tiling/tiled_ops.h"

namespace spillway::libtorch {
namespace {

using at::Tensor;

// The CPU draws normal values sixteen at a time, and treats the last sixteen specially. Runs like
// these get the values that the whole would.
std::vector<Tile> split_for_random(const Tensor& flat) {
  constexpr int64_t kGroup = 16;
  const int64_t length = static_cast<int64_t>(stored(flat)->tiles().tile_bytes) /
                         flat.element_size() / kGroup * kGroup;
  std::vector<Tile> tiles;
  for (int64_t start = 0; start < flat.numel(); start += tiles.back().sizes[0]) {
    const int64_t rest = flat.numel() - start;
    tiles.push_back({{start}, {rest < length + kGroup ? rest : length}});
  }
  return tiles;
}

struct Windows {
  void open(const Tensor& view, Access access = Access::kRead,
            Window::Route route = Window::Route::kOnDevice) {
    shown.push_back(*all.emplace_back(view, access, route));
  }

  std::deque<Window> all;
  std::vector<Tensor> shown;
};

Results map_in_place(const Invocation& call, const Pattern& pattern, std::vector<Tensor> operands,
                     Tiling tiling) {
  const std::vector<Tensor> originals = operands;
  const bool fills = is_fill(call.op);
  std::vector<Access> accesses;
  std::vector<Window::Route> routes;
  std::vector<Tensor> read;
  for (size_t i = 0; i < operands.size(); ++i) {
    // Unscaling also writes one flag for the whole tensor.
    const bool flag = i > 0 && operands[i].numel() == 1 && !pattern.is_out(i);
    if (pattern.writes(i) && !flag && !can_write(operands[i], operands, tiling))
      return std::nullopt;
    const bool alone = std::ranges::count_if(operands, [&](const Tensor& other) {
                         return share_storage(operands[i], other);
                       }) == 1;
    const bool replaced = alone && (fills || pattern.is_out(i));
    accesses.push_back(!pattern.writes(i) ? Access::kRead
                       : replaced         ? Access::kOverwrite
                                          : Access::kWrite);
    routes.push_back(alone ? Window::Route::kOnDevice : Window::Route::kThroughHost);
    if (accesses.back() != Access::kOverwrite) read.push_back(operands[i]);
  }
  if (is_random_fill(call.op) && operands.size() == 1 && operands[0].is_contiguous()) {
    operands[0] = view_of(operands[0], {operands[0].numel(), 1, operands[0].storage_offset()});
    tiling.tiles = split_for_random(operands[0]);
  }

  each_tile(tiling.tiles, read, [&](const Tile& tile) {
    // If the operation is refused, that is at the first tile, which must then keep its values.
    const bool first = &tile == tiling.tiles.data();
    Windows windows;
    for (size_t i = 0; i < operands.size(); ++i) {
      windows.open(tile.of(operands[i]),
                   first && accesses[i] == Access::kOverwrite ? Access::kWrite : accesses[i],
                   routes[i]);
    }
    pattern(windows.shown);
    for (Window& window : windows.all) window.commit();
  });
  torch::jit::Stack results;
  for (size_t i = 0; i < originals.size(); ++i) {
    if (!pattern.writes(i)) continue;
    note_written(originals[i]);
    if (results.size() < call.op.schema().returns().size()) results.emplace_back(originals[i]);
  }
  return results;
}

// LibTorch knows the derivative of a tile, so each is computed once more with autograd on.
void map_backward(const Pattern& pattern, std::span<const Tile> tiles, const Tensor& gradient,
                  at::TensorList operands, GradientSums& sums) {
  std::vector<Tensor> read = operands.vec();
  read.push_back(gradient);
  each_tile(tiles, read, [&](const Tile& tile) {
    Windows windows;
    std::vector<Tensor> wanted;
    for (size_t i = 0; i < operands.size(); ++i) {
      windows.open(tile.of(operands[i]));
      if (sums[i]) wanted.push_back(windows.shown[i] = windows.shown[i].detach().requires_grad_());
    }
    const c10::AutoGradMode recording(true);
    const Tensor result = pattern(windows.shown);
    if (!result.requires_grad()) return;
    const Window given(tile.of(gradient));
    const std::vector<Tensor> parts =
        torch::autograd::grad({result}, wanted, {given->to(result.dtype())}, /*retain_graph=*/false,
                              /*create_graph=*/false, /*allow_unused=*/true);
    for (size_t i = 0, next = 0; i < operands.size(); ++i) {
      if (sums[i] && parts[next++].defined()) sums[i]->add(tile, parts[next - 1]);
    }
  });
}

// As `tile_together`, with copies in place of the operands that are only read and lie otherwise.
std::optional<Tiling> bring_into_one_order(std::vector<Tensor>& operands,
                                           absl::FunctionRef<bool(size_t)> is_written) {
  if (std::optional<Tiling> tiling = tile_together(operands)) return tiling;
  if (!std::ranges::all_of(operands, is_dense)) return std::nullopt;
  std::optional<size_t> lead;
  const auto rank_of = [&](size_t i) { return std::pair(is_written(i), operands[i].numel()); };
  for (size_t i = 0; i < operands.size(); ++i) {
    if (stored(operands[i]) != nullptr && (!lead || rank_of(i) > rank_of(*lead))) lead = i;
  }
  for (size_t i = 0; lead && i < operands.size(); ++i) {
    Tensor& operand = operands[i];
    if (i == *lead || is_written(i) || stored(operand) == nullptr) continue;
    operand = copy_as(operand, ordered_like(operand.sizes(), operands[*lead]),
                      operand.scalar_type(), operand.device());
  }
  return tile_together(operands);
}

Layout layout_of_result(const Tiling& tiling) {
  const auto geometry =
      at::inferExpandGeometry_dimvector(tiling.lead.sizes(), tiling.lead.strides(), tiling.shape);
  const bool repeated = tiling.lead.numel() != c10::multiply_integers(tiling.shape);
  return repeated ? Layout(at::empty(tiling.shape, c10::kMeta))
                  : dense_like({tiling.shape, geometry.strides});
}

}  // namespace

Results map_in_tiles(const Invocation& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  if (!Pattern::suits(call)) return std::nullopt;
  std::vector<Tensor> operands;
  const Pattern pattern(call, operands);
  // Other ways serve these: an `out` that has yet to get its size, and a write that is recorded.
  if (schema.is_mutable() &&
      (is_recorded(operands) || (has_out(schema) && operands.back().numel() == 0)))
    return std::nullopt;
  std::optional<Tiling> tiling =
      bring_into_one_order(operands, [&](size_t i) { return pattern.writes(i); });
  if (!tiling) return std::nullopt;
  if (schema.is_mutable()) return map_in_place(call, pattern, operands, *std::move(tiling));

  Tensor result;
  const bool recorded = is_recorded(operands);
  each_tile(tiling->tiles, operands, [&](const Tile& tile) {
    Windows windows;
    for (const Tensor& operand : operands) windows.open(tile.of(operand));
    const Tensor part = pattern(windows.shown);
    if (!result.defined()) {
      result = make_result(*stored(tiling->lead), layout_of_result(*tiling), part.scalar_type(),
                           part.device(), recorded);
    }
    windows.all.clear();
    Window(tile.of(result), Access::kOverwrite, Window::Route::kOnHost)->copy_(part);
  });
  result = record(result, operands, operands,
                  [pattern, tiles = tiling->tiles, order = Layout(result)](
                      const Tensor& gradient, at::TensorList saved, GradientSums& sums) {
                    map_backward(pattern, tiles, in_order_of(gradient, order), saved, sums);
                  });
  return pattern.results_of(result);
}

Results compare_in_tiles(const Invocation& call) {
  if (call.name() == "equal" && call.tensor(0).sizes() != call.tensor(1).sizes())
    return torch::jit::Stack{false};
  std::vector operands = {call.tensor(0).detach(), call.tensor(1).detach()};
  const std::optional<Tiling> tiling =
      bring_into_one_order(operands, [](size_t /*i*/) { return false; });
  if (!tiling) return std::nullopt;
  bool same = true;
  each_tile(tiling->tiles, operands, [&](const Tile& tile) {
    const Window left(tile.of(operands[0]));
    const Window right(tile.of(operands[1]));
    torch::jit::Stack stack = call.arguments.vec();
    stack[0] = *left;
    stack[1] = *right;
    call.op.callBoxed(stack);
    same &= stack[0].toBool();
  });
  return torch::jit::Stack{same};
}

}  // namespace spillway::libtorch
