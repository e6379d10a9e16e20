#include "engine/access/registry.h"

#include <absl/strings/str_cat.h>

#include "core/status.h"

namespace spillway::engine {
namespace {

template <typename Map>
absl::StatusOr<typename Map::mapped_type> look_up(const Map& map, typename Map::key_type id,
                                                  const char* kind) {
  const auto found = map.find(id);
  if (found != map.end()) return found->second;
  return absl::NotFoundError(absl::StrCat("there is no ", kind, " with the id ",
                                          static_cast<uint64_t>(id),
                                          "; it was removed, or never added to this store"));
}

}  // namespace

TensorId Registry::add(TensorAccessPtr tensor) {
  const TensorId id = tensor->tensor->id;
  const MutexLock lock(mutex_);
  tensors_[id] = std::move(tensor);
  return id;
}

StateId Registry::add(StateAccessPtr state) {
  const MutexLock lock(mutex_);
  const auto id = static_cast<StateId>(++last_state_id_);
  states_[id] = std::move(state);
  return id;
}

absl::StatusOr<TensorAccessPtr> Registry::find(TensorId id) const {
  SPILLWAY_RETURN_IF_ERROR(health_.status());
  const MutexLock lock(mutex_);
  return look_up(tensors_, id, "tensor");
}

absl::StatusOr<TensorAccessPtr> Registry::find_gradient(TensorId id) const {
  SPILLWAY_ASSIGN_OR_RETURN(TensorAccessPtr found, find(id));
  const Tensor& tensor = *found->tensor;
  if (tensor.is_gradient() && tensor.dtype != DType::kByte) return found;
  return found->not_a_gradient();
}

absl::StatusOr<StateAccessPtr> Registry::find(StateId id) const {
  SPILLWAY_RETURN_IF_ERROR(health_.status());
  const MutexLock lock(mutex_);
  return look_up(states_, id, "optimizer state");
}

// In these three, what is removed is destroyed after the lock has been released.

void Registry::remove(TensorId id) {
  if (health_.forked()) return;
  decltype(tensors_)::node_type removed;
  const MutexLock lock(mutex_);
  removed = tensors_.extract(id);
}

void Registry::remove(StateId id) {
  if (health_.forked()) return;
  decltype(states_)::node_type removed;
  const MutexLock lock(mutex_);
  removed = states_.extract(id);
}

void Registry::clear() {
  decltype(tensors_) tensors;
  decltype(states_) states;
  const MutexLock lock(mutex_);
  tensors.swap(tensors_);
  states.swap(states_);
}

}  // namespace spillway::engine
