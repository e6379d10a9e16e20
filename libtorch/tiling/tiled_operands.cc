#include "libtorch/tiling/tiled_operands.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>

#include "libtorch/storage/reordering.h"
#include "libtorch/tiling/tiled_autograd.h"

namespace spillway::libtorch {

using at::Tensor;

bool overlap_unevenly(const Tensor& written, const Tensor& other) {
  if (!share_storage(written, other) ||
      (written.storage_offset() == other.storage_offset() && written.sizes() == other.sizes() &&
       written.strides() == other.strides())) {
    return false;
  }
  const auto begin = [](const Tensor& tensor) {
    return tensor.storage_offset() * tensor.element_size();
  };
  const auto end = [&](const Tensor& tensor) {
    return begin(tensor) + Layout(tensor).span() * tensor.element_size();
  };
  return begin(written) < end(other) && begin(other) < end(written);
}

bool is_small_view(const Tensor& view) {
  const ManagedStorage* const storage = tiled(view);
  return storage != nullptr && view.nbytes() < view.storage().nbytes() &&
         view.nbytes() <= storage->tiles().stored_above_bytes;
}

std::optional<Tiling> tile_together(at::TensorList operands) {
  Tiling tiling;
  size_t widest = 1;
  for (const Tensor& operand : operands) {
    if (operand.layout() != c10::kStrided || operand.is_nested() || operand.is_quantized())
      return std::nullopt;
    tiling.shape = at::infer_size_dimvector(tiling.shape, operand.sizes());
    if (operand.dim() > 0) widest = std::max<size_t>(widest, operand.element_size());
    if (stored(operand) != nullptr &&
        (!tiling.lead.defined() || Layout(operand).span() > Layout(tiling.lead).span())) {
      tiling.lead = operand;
    }
  }
  if (!tiling.lead.defined()) return std::nullopt;
  tiling.tiles = split(tiling.shape, tiling.lead, stored(tiling.lead)->tiles().tile_bytes, widest);
  // One empty tile still gives the result its dtype.
  if (tiling.tiles.empty())
    tiling.tiles.push_back({c10::DimVector(tiling.shape.size()), tiling.shape});
  const auto suited = [&](const Tensor& operand) {
    const uint64_t bytes = tiling.tiles.front().of(Layout(operand)).span() * operand.element_size();
    return stored(operand) == nullptr || bytes <= 2 * stored(tiling.lead)->tiles().tile_bytes;
  };
  return std::ranges::all_of(operands, suited) ? std::optional(tiling) : std::nullopt;
}

Tensor copy_as(const Tensor& source, const Layout& layout, c10::ScalarType type,
               c10::Device device) {
  const Tensor result = make_result(*stored(source), layout, type, device, is_recorded(source));
  copy_in_any_order(result, source);
  const size_t widest = std::max(source.element_size(), result.element_size());
  const auto backward = [order = Layout(source), widest,
                         tile_bytes = stored(source)->tiles().tile_bytes](
                            const Tensor& given, at::TensorList /*saved*/, GradientSums& sums) {
    const Tensor gradient = in_order_of(given, order);
    each_tile(split(order.sizes, order, tile_bytes, widest), gradient, Tier::kHost,
              [&](const Tile& tile) {
                sums[0]->add(tile,
                             *Window(tile.of(gradient), Access::kRead, Window::Route::kOnHost));
              });
  };
  const auto derivative = [options = source.options()](const Tensor& given,
                                                       at::TensorList /*saved*/,
                                                       const std::vector<bool>& /*wanted*/) {
    return std::vector{given.to(options)};
  };
  return record(result, source, {}, backward, derivative);
}

bool can_write(const Tensor& target, at::TensorList operands, const Tiling& tiling) {
  return !is_recorded(operands) && target.sizes() == c10::IntArrayRef(tiling.shape) &&
         at::has_internal_overlap(target) != at::MemOverlap::Yes &&
         std::ranges::none_of(operands,
                              [&](const Tensor& other) { return overlap_unevenly(target, other); });
}

void note_written(const Tensor& tensor) {
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace spillway::libtorch
