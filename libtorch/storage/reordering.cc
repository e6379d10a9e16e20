#include "libtorch/storage/reordering.h"

#include <ATen/ExpandUtils.h>
#include <c10/util/strides.h>

#include <algorithm>

namespace spillway::libtorch {
namespace {

std::optional<Tile> overlap_of(const Tile& a, const Tile& b) {
  Tile both = a;
  for (size_t dim = 0; dim < a.sizes.size(); ++dim) {
    both.starts[dim] = std::max(a.starts[dim], b.starts[dim]);
    both.sizes[dim] =
        std::min(a.starts[dim] + a.sizes[dim], b.starts[dim] + b.sizes[dim]) - both.starts[dim];
    if (both.sizes[dim] <= 0) return std::nullopt;
  }
  return both;
}

// That part of what a window shows of a tile.
at::Tensor part_of(const Window& window, const Tile& tile, Tile part) {
  for (size_t dim = 0; dim < part.starts.size(); ++dim) part.starts[dim] -= tile.starts[dim];
  return part.of(*window);
}

// Each tile of the target needs a little of every tile of the source. So those parts are first cut
// out and laid end to end, and each tensor is gone through once.
void copy_through_blocks(const at::Tensor& target, const at::Tensor& source) {
  constexpr auto kOnHost = Window::Route::kOnHost;
  const std::vector<Tile> from = split(source), to = split(target);
  const at::Tensor blocks =
      ManagedStorage::zeros(stored(source)->runtime(), {source.numel(), 1}, source.scalar_type(),
                            c10::kCPU, stored(source)->name_of_result(), {Role::kActivation});
  const auto block_at = [](const Tile& part, int64_t offset) {
    return Layout(part.sizes, c10::contiguous_strides(part.sizes), offset);
  };
  std::vector<std::vector<std::pair<Tile, int64_t>>> parts_of_target(to.size());
  int64_t filled = 0;
  each_tile(from, source, Tier::kHost, [&](const Tile& tile) {
    const Window values(tile.of(source), Access::kRead, kOnHost);
    const int64_t begin = filled;
    const Window room(view_of(blocks, {c10::multiply_integers(tile.sizes), 1, begin}),
                      Access::kOverwrite, kOnHost);
    for (size_t i = 0; i < to.size(); ++i) {
      const std::optional<Tile> part = overlap_of(tile, to[i]);
      if (!part) continue;
      view_of(*room, block_at(*part, filled - begin)).copy_(part_of(values, tile, *part));
      parts_of_target[i].emplace_back(*part, filled);
      filled += c10::multiply_integers(part->sizes);
    }
  });
  each_tile(to, {}, Tier::kHost, [&](const Tile& tile) {
    const Window room(tile.of(target), Access::kOverwrite, kOnHost);
    for (const auto& [part, offset] : parts_of_target[&tile - to.data()]) {
      part_of(room, tile, part)
          .copy_(*Window(view_of(blocks, block_at(part, offset)), Access::kRead, kOnHost));
    }
  });
}

}  // namespace

bool suits_tiles(const at::Tensor& tensor, std::span<const Tile> tiles) {
  const ManagedStorage* const storage = stored(tensor);
  return storage == nullptr || tiles.empty() ||
         static_cast<uint64_t>(tiles.front().of(Layout(tensor)).span()) * tensor.element_size() <=
             2 * storage->tiles().tile_bytes;
}

void copy_in_any_order(const at::Tensor& target, const at::Tensor& given) {
  if (target.numel() == 0) return;
  const at::Tensor source = view_of(
      given,
      {target.sizes(),
       at::inferExpandGeometry_dimvector(given.sizes(), given.strides(), target.sizes()).strides,
       given.storage_offset()});
  const at::Tensor& lead = stored(target) != nullptr ? target : source;
  const std::vector<Tile> tiles = split(lead.sizes(), lead, stored(lead)->tiles().tile_bytes,
                                        std::max(target.element_size(), source.element_size()));
  suits_tiles(source, tiles) ? copy_by_tiles(tiles, target, source)
                             : copy_through_blocks(target, source);
}

Layout ordered_like(c10::IntArrayRef sizes, const Layout& pattern) {
  std::vector<int64_t> strides(sizes.size(), INT64_MAX);
  const size_t common = std::min(sizes.size(), pattern.strides.size());
  std::copy_n(pattern.strides.rbegin(), common, strides.rbegin());
  return dense_like({sizes, strides});
}

at::Tensor in_order_of(const at::Tensor& values, const Layout& pattern) {
  const ManagedStorage* const storage = stored(values);
  if (storage == nullptr ||
      suits_tiles(values, split(pattern.sizes, pattern, storage->tiles().tile_bytes,
                                values.element_size()))) {
    return values;
  }
  at::Tensor copy = make_result(*storage, ordered_like(values.sizes(), pattern),
                                values.scalar_type(), values.device(), /*recorded=*/true);
  copy_in_any_order(copy, values);
  return copy;
}

}  // namespace spillway::libtorch
