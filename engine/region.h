// The unit that is on the device: a whole tensor, or a tile of one.
#pragma once

#include <tuple>

#include "engine/tensor.h"

namespace spillway::engine {

struct Region {
  // The regions of one tensor are next to each other in this order.
  using Key = std::tuple<TensorId, uint64_t, uint64_t>;

  static Region whole(std::shared_ptr<Tensor> tensor) {
    const uint64_t elements = tensor->elements;
    return {std::move(tensor), {0, elements}};
  }

  bool is_whole() const { return elements.end - elements.begin == tensor->elements; }
  uint64_t offset_bytes() const { return elements.begin * size_of(tensor->dtype); }
  uint64_t bytes() const { return (elements.end - elements.begin) * size_of(tensor->dtype); }
  Key key() const { return {tensor->id, elements.begin, elements.end}; }

  std::shared_ptr<Tensor> tensor;
  Segment elements;
};

}  // namespace spillway::engine
