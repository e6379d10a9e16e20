// Follows the tensors that one micro-batch makes, and builds its profile. Not thread-safe.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "libtorch/storage/managed_storage.h"
#include "spillway/interleaving.h"

namespace spillway::libtorch {

// Null unless the tensor has bytes of its own on a device that Spillway serves.
const c10::StorageImpl* plain_storage_of(const at::Tensor& tensor);

// It counts the results of operations, and not what an allocator has handed out. So it finds the
// same on any device and with any timing.
class Profiler {
 public:
  explicit Profiler(const Activations& activations) : activations_(activations) {}

  // For a result with a plain storage that no argument had.
  void note_made(const at::Tensor& result, bool from_weights);
  bool has_made(const c10::StorageImpl* storage) const { return made_.contains(storage); }
  // Whether it has been computed from a matrix of weights. A cached mask or table has not.
  bool is_from_weights(const c10::StorageImpl* storage) const {
    const auto found = made_.find(storage);
    return found != made_.end() && found->second.is_from_weights;
  }
  // It no longer counts as alive, since a gradient takes it over.
  void give_up(const c10::StorageImpl* storage);

  // Returns the bytes that are alive there.
  uint64_t add_point(uint64_t name);
  void add_use(const MicroBatchProfile::Use& use);
  size_t points() const { return profile.points.size(); }
  // Closes the points of each range, which goes from its first to the one after its last.
  void close(std::span<const std::pair<size_t, size_t>> ranges);

  MicroBatchProfile profile;

 private:
  struct Made {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    bool is_from_weights;
  };
  struct Alive {
    const c10::StorageImpl* storage;
    uint64_t bytes;
    Tier tier;
  };

  const Activations& activations_;
  absl::flat_hash_map<const c10::StorageImpl*, Made> made_;
  std::vector<Alive> alive_;
};

}  // namespace spillway::libtorch
