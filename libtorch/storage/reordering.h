// Copies between tensors in the store whose dimensions lie in different orders.
#pragma once

#include "libtorch/storage/tiles.h"

namespace spillway::libtorch {

// Whether those tiles of a tensor, which follow another, span little more than a tile.
bool suits_tiles(const at::Tensor& tensor, std::span<const Tile> tiles);

// `target.copy_(source)` within the budget, where either is in the store. Autograd is not told.
void copy_in_any_order(const at::Tensor& target, const at::Tensor& source);

// Those sizes without gaps, with the dimensions in the order of `pattern`'s last ones.
Layout ordered_like(c10::IntArrayRef sizes, const Layout& pattern);
// The values themselves if the tiles of `pattern` suit them, and otherwise a copy that they do.
at::Tensor in_order_of(const at::Tensor& values, const Layout& pattern);

}  // namespace spillway::libtorch
