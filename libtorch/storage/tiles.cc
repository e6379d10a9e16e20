#include "libtorch/storage/tiles.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <numeric>

#include "core/read_ahead.h"
#include "core/sizes.h"
#include "libtorch/storage/devices.h"

namespace spillway::libtorch {
namespace {

constexpr size_t kTilesAhead = 2;

void prefetch(const Tile& tile, at::TensorList tensors, Tier highest) {
  for (const at::Tensor& tensor : tensors) {
    if (const ManagedStorage* storage = stored(tensor))
      storage->engine().prefetch(range_of(tile.of(tensor)),
                                 std::max(highest, tier_of(tensor.device())));
  }
}

}  // namespace

Layout Tile::of(const Layout& whole) const {
  Layout part = whole;
  const size_t lacking = sizes.size() - whole.sizes.size();
  for (size_t dim = 0; dim < whole.sizes.size(); ++dim) {
    if (whole.sizes[dim] == 1) continue;
    part.sizes[dim] = sizes[lacking + dim];
    part.offset += starts[lacking + dim] * whole.strides[dim];
  }
  return part;
}

// A number stays the tensor that it is, which has its own rules of type promotion.
at::Tensor Tile::of(const at::Tensor& whole) const {
  return whole.dim() == 0 ? whole : view_of(whole, of(Layout(whole)));
}

std::vector<Tile> split(c10::IntArrayRef shape, const Layout& lead, uint64_t tile_bytes,
                        size_t width) {
  if (c10::multiply_integers(shape) == 0) return {};
  const c10::DimVector strides =
      at::inferExpandGeometry_dimvector(lead.sizes, lead.strides, shape).strides;
  c10::DimVector inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  // Dimensions that only repeat the lead come last.
  std::ranges::stable_sort(inner_first, {},
                           [&](int64_t dim) { return static_cast<uint64_t>(strides[dim] - 1); });

  const auto limit = static_cast<int64_t>(std::max<uint64_t>(tile_bytes / width, 1));
  c10::DimVector steps(shape.size(), 1);
  int64_t span = 1;
  int64_t count = 1;
  for (const int64_t dim : inner_first) {
    const int64_t by_span = strides[dim] == 0 ? limit : (limit - span) / strides[dim] + 1;
    steps[dim] = std::min({shape[dim], by_span, limit / count});
    if (steps[dim] < shape[dim]) break;
    span += (shape[dim] - 1) * strides[dim];
    count *= shape[dim];
  }

  std::vector<Tile> tiles;
  c10::DimVector at(shape.size(), 0);
  for (bool more = true; more;) {
    Tile& tile = tiles.emplace_back(Tile{at, steps});
    for (size_t dim = 0; dim < shape.size(); ++dim)
      tile.sizes[dim] = std::min(steps[dim], shape[dim] - at[dim]);
    more = std::ranges::any_of(inner_first, [&](int64_t dim) {
      at[dim] = at[dim] + steps[dim] < shape[dim] ? at[dim] + steps[dim] : 0;
      return at[dim] != 0;
    });
  }
  return tiles;
}

std::vector<Tile> split(const at::Tensor& tensor) {
  return split(tensor.sizes(), tensor, stored(tensor)->tiles().tile_bytes, tensor.element_size());
}

void each_tile(std::span<const Tile> tiles, at::TensorList read, Tier highest,
               absl::FunctionRef<void(const Tile&)> visit) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
  const c10::NoGradGuard no_grad;
  ReadAhead window;  // it counts tiles, and not bytes
  for (size_t i = 0; i < tiles.size(); ++i, window.pop()) {
    window.fill(1 + kTilesAhead, [&](size_t ahead) -> std::optional<uint64_t> {
      if (i + ahead == tiles.size()) return std::nullopt;
      prefetch(tiles[i + ahead], read, highest);
      return 1;
    });
    visit(tiles[i]);
  }
}

Range range_of(const at::Tensor& view, Access access) {
  const ManagedStorage& storage = *stored(view);
  const size_t width = size_of(storage.dtype());
  const uint64_t begin = view.storage_offset() * view.element_size();
  const uint64_t end = begin + Layout(view).span() * view.element_size();
  const bool covered =
      view.is_non_overlapping_and_dense() && begin % width == 0 && end % width == 0;
  Range range = storage.range(access == Access::kOverwrite && !covered ? Access::kWrite : access,
                              begin / width, divide_up(end, width) - begin / width);
  range.tile = true;
  return range;
}

Window::Window(const at::Tensor& view, Access access, Route route)
    : writes_(access != Access::kRead), shown_(view) {
  const ManagedStorage* const storage = stored(view);
  if (storage == nullptr) return;
  if (writes_) storage->before_write();
  const Range range = range_of(view, access);
  const c10::Device place = route != Route::kOnDevice || writes_ ? c10::kCPU : view.device();
  const std::span<std::byte> leased =
      lease_.emplace(place, storage->engine(), std::span(&range, 1)).bytes();
  const size_t skipped = view.storage_offset() * view.element_size() % size_of(storage->dtype());
  leased_ = bytes_at(leased.data() + skipped, leased.size() - skipped, place);
  if (place != view.device() && route != Route::kOnHost) {
    on_device_ = at::empty(leased_.sizes(), leased_.options().device(view.device()));
    if (range.access != Access::kOverwrite) on_device_.copy_(leased_);
  }
  shown_ = tensor_on((on_device_.defined() ? on_device_ : leased_).storage(), view.scalar_type(),
                     {view.sizes(), view.strides()});
  shown_._set_neg(view.is_neg());
  shown_._set_conj(view.is_conj());
}

void Window::commit() {
  if (writes_ && on_device_.defined()) leased_.copy_(on_device_);
}

// The host's copy is the one that counts, so no managed tile needs to visit a device.
void copy_by_tiles(std::span<const Tile> tiles, const at::Tensor& target,
                   const at::Tensor& source) {
  each_tile(tiles, source, Tier::kHost, [&](const Tile& tile) {
    const Window from(tile.of(source), Access::kRead, Window::Route::kOnHost);
    // If the copy is refused, that is at the first tile, which must then keep its values.
    const bool first = &tile == tiles.data();
    Window(tile.of(target), first ? Access::kWrite : Access::kOverwrite, Window::Route::kOnHost)
        ->copy_(*from);
  });
}

at::Tensor make_result(const ManagedStorage& source, const Layout& layout, c10::ScalarType type,
                       c10::Device device, bool recorded) {
  const std::shared_ptr<Runtime>& runtime = source.runtime();
  if (!is_supported(device) || !use_device(runtime, device).ok() ||
      layout.span() * c10::elementSize(type) <= runtime->tiles(device).stored_above_bytes) {
    return at::empty_strided(layout.sizes, layout.strides, at::dtype(type).device(device));
  }
  const bool gradient = source.role() == Role::kGradient && dtype_of(type) != DType::kByte;
  const Role role = StepScope::current() != nullptr ? Role::kOptimizerState
                    : gradient                      ? Role::kGradient
                    : recorded                      ? Role::kActivation
                                                    : Role::kParameter;
  return ManagedStorage::zeros(runtime, layout, type, device, source.name_of_result(), {role});
}

Layout dense_like(const Layout& layout) {
  return {layout.sizes, at::infer_dense_strides(layout.sizes, layout.strides)};
}

}  // namespace spillway::libtorch
