// Sums the gradients of a group of micro-batches on the device, so that each comes down once.
#pragma once

#include <absl/container/btree_map.h>

#include "libtorch/storage/managed_storage.h"

namespace spillway::libtorch {

// A sum starts from what the gradient has and rounds as the host would, so it has the same bits.
// Not thread-safe.
class DeviceSums {
 public:
  // As MicroBatch::sum_on_device. `more_follow` says whether others will add to the gradient soon.
  bool add(const at::Tensor& part, const at::Tensor& values, bool lends, bool more_follow);
  // Gives a gradient its sum, if it has one.
  void end(const at::Tensor& gradient);
  void end_all();
  bool empty() const { return sums_.empty(); }

 private:
  struct Sum {
    c10::Storage gradient;
    at::Tensor values;
    c10::Stream stream;
  };

  static void hand_in(const Sum& sum);

  absl::btree_map<TensorId, Sum> sums_;
};

}  // namespace spillway::libtorch
