// Tiles for several tensors whose elements correspond, as in an element-wise operation or a copy.
#pragma once

#include "libtorch/storage/tiles.h"

namespace spillway::libtorch {

struct Tiling {
  c10::DimVector shape;  // to which they all broadcast
  at::Tensor lead;       // the tensor in the store that the tiles follow
  std::vector<Tile> tiles;
};

// Nothing unless some are in the store, and those have their elements in about the same order.
std::optional<Tiling> tile_together(at::TensorList operands);

// A copy with that layout, dtype and device, which autograd records. The source is in the store.
at::Tensor copy_as(const at::Tensor& source, const Layout& layout, c10::ScalarType type,
                   c10::Device device);

// Whether it is a part of a tiled tensor that the budget could hold by itself.
bool is_small_view(const at::Tensor& view);
// A tile could then read what an earlier one has written.
bool overlap_unevenly(const at::Tensor& written, const at::Tensor& other);
// Whether writing one of the operands tile by tile has the effect of writing it whole.
bool can_write(const at::Tensor& target, at::TensorList operands, const Tiling& tiling);
// Tells autograd.
void note_written(const at::Tensor& tensor);

}  // namespace spillway::libtorch
