// The unit that is on the device: a whole tensor, or a tile of one.
#pragma once

#include <tuple>

#include "tier/host/tensor_store.h"

namespace spillway::tier {

// A tensor as the device tier sees it. The host's copy is the original, and the device has
// replicas.
class Original {
 public:
  struct Source {
    BufferPtr values;
    // Waits until the updates that are under way have written that many of the first bytes.
    std::function<absl::Status(uint64_t)> await_bytes_before;
  };

  Original(TensorId own_id, Role own_role, uint64_t bytes, NamePtr own_label)
      : id(own_id), role(own_role), label(std::move(own_label)), bytes_(bytes) {}
  virtual ~Original() = default;

  // Calls `begin` at a moment when nobody can start to write the host's copy, so that later writers
  // see the upload and wait for it. Gives nothing if one is writing now, or if `begin` says no.
  virtual std::optional<Source> open_for_upload(absl::FunctionRef<bool()> begin) = 0;

  uint64_t bytes() const { return bytes_; }
  bool is_gradient() const { return role == Role::kGradient; }
  std::string name() const { return label->get(); }

  const TensorId id;
  const Role role;
  const NamePtr label;

 private:
  const uint64_t bytes_;
};

struct Region {
  // The regions of one tensor are next to each other in this order.
  using Key = std::tuple<TensorId, uint64_t, uint64_t>;

  static Region whole(std::shared_ptr<Original> tensor) {
    const uint64_t bytes = tensor->bytes();
    return {std::move(tensor), 0, bytes};
  }

  uint64_t end_bytes() const { return offset_bytes + bytes; }
  Key key() const { return {tensor->id, offset_bytes, bytes}; }

  std::shared_ptr<Original> tensor;
  uint64_t offset_bytes = 0;
  uint64_t bytes = 0;
};

}  // namespace spillway::tier
