// Cuts tensors into tiles that the budget can hold, and lends each as an ordinary tensor.
#pragma once

#include <c10/core/GradMode.h>

#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {

// A box in the index space of a shape.
struct Tile {
  // The part of anything that broadcasts to the shape.
  Layout of(const Layout& whole) const;
  at::Tensor of(const at::Tensor& whole) const;

  c10::DimVector starts;
  c10::DimVector sizes;
};

// Tiles of `shape` in the order of `lead`'s storage, in which none spans more than `tile_bytes` of
// elements that are `width` wide.
std::vector<Tile> split(c10::IntArrayRef shape, const Layout& lead, uint64_t tile_bytes,
                        size_t width);
// Those of a tensor in the store, by itself.
std::vector<Tile> split(const at::Tensor& tensor);

// Visits the tiles in order, and asks for those of `read` that come next, up to their own tier or
// to `highest`. Operations in `visit` are not recorded and not intercepted, so it reaches managed
// tensors through Windows.
void each_tile(std::span<const Tile> tiles, at::TensorList read, Tier highest,
               absl::FunctionRef<void(const Tile&)> visit);
inline void each_tile(std::span<const Tile> tiles, at::TensorList read,
                      absl::FunctionRef<void(const Tile&)> visit) {
  each_tile(tiles, read, Tier::kDevice, visit);
}

// Shows a view as an ordinary tensor, by leasing only the part of the storage that it spans. A view
// that is ordinary already is shown as it is.
class Window {
 public:
  // Where a tensor of a device is shown.
  enum class Route {
    kOnDevice,     // only whole tensors are written there, so a writer goes through the host
    kThroughHost,  // as a copy of the host's bytes, which may then be written by another window
    kOnHost,
  };

  explicit Window(const at::Tensor& view, Access access = Access::kRead,
                  Route route = Route::kOnDevice);

  const at::Tensor& operator*() const { return shown_; }
  const at::Tensor* operator->() const { return &shown_; }
  // Call it when writing has ended.
  void commit();

 private:
  std::optional<PlacedLease> lease_;
  at::Tensor leased_;
  at::Tensor on_device_;  // a copy of those bytes
  const bool writes_;
  at::Tensor shown_;
};

// The elements of its engine tensor that a view in the store spans.
Range range_of(const at::Tensor& view, Access access = Access::kRead);

// `target.copy_(source)`, for a source that is no larger than the target and tiles that suit both.
void copy_by_tiles(std::span<const Tile> tiles, const at::Tensor& target, const at::Tensor& source);

// A tensor that has yet to get its values. It is managed if the budget could not hold it.
at::Tensor make_result(const ManagedStorage& source, const Layout& layout, c10::ScalarType type,
                       c10::Device device, bool recorded);

// The same sizes with no gaps or overlaps, in the same order of dimensions.
Layout dense_like(const Layout& layout);

}  // namespace spillway::libtorch
