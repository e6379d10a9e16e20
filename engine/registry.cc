#include "engine/registry.h"

#include <absl/strings/str_cat.h>

#include <algorithm>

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

template <typename Map>
typename Map::mapped_type take_out(Map& map, typename Map::key_type id) {
  auto node = map.extract(id);
  return node ? std::move(node.mapped()) : nullptr;
}

}  // namespace

TensorId Registry::add(const TensorSpec& spec, TensorId weights, NamePtr name, BufferPtr values) {
  const MutexLock lock(mutex_);
  const auto id = static_cast<TensorId>(++last_id_);
  tensors_.emplace(id,
                   std::make_shared<Tensor>(id, spec, weights, std::move(name), std::move(values)));
  return id;
}

StateId Registry::add(std::shared_ptr<State> state) {
  const MutexLock lock(mutex_);
  const auto id = static_cast<StateId>(++last_id_);
  state->seed = states_added_++;
  states_[id] = std::move(state);
  return id;
}

void Registry::retire_seed(uint64_t seed) {
  const MutexLock lock(mutex_);
  states_added_ = std::max(states_added_, seed + 1);
}

absl::StatusOr<std::shared_ptr<Tensor>> Registry::find(TensorId id) const {
  const MutexLock lock(mutex_);
  return look_up(tensors_, id, "tensor");
}

absl::StatusOr<std::shared_ptr<State>> Registry::find(StateId id) const {
  const MutexLock lock(mutex_);
  return look_up(states_, id, "optimizer state");
}

std::shared_ptr<Tensor> Registry::remove(TensorId id) {
  const MutexLock lock(mutex_);
  return take_out(tensors_, id);
}

std::shared_ptr<State> Registry::remove(StateId id) {
  const MutexLock lock(mutex_);
  return take_out(states_, id);
}

}  // namespace spillway::engine
