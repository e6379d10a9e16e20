#include "libtorch/interleave/profiler.h"

namespace spillway::libtorch {

const c10::StorageImpl* plain_storage_of(const at::Tensor& tensor) {
  const bool is_plain = tensor.defined() && tensor.has_storage() && !is_subclass(tensor) &&
                        !tensor.key_set().has(c10::DispatchKey::Functionalize) &&
                        is_supported(tensor.device());
  return is_plain ? tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl() : nullptr;
}

void Profiler::note_made(const at::Tensor& result, bool from_weights) {
  const c10::Storage& storage = result.unsafeGetTensorImpl()->unsafe_storage();
  const c10::StorageImpl* const own = storage.unsafeGetStorageImpl();
  if (made_.try_emplace(own, Made{storage.getWeakStorageImpl(), from_weights}).second &&
      !is_tagged(result))
    alive_.push_back({own, storage.nbytes(), tier_of(result.device())});
}

void Profiler::give_up(const c10::StorageImpl* storage) {
  std::erase_if(alive_, [&](const Alive& each) { return each.storage == storage; });
}

uint64_t Profiler::add_point(uint64_t name) {
  uint64_t bytes = 0;
  std::erase_if(alive_, [&](const Alive& each) {
    const auto made = made_.find(each.storage);
    const size_t users = made->second.storage.use_count();
    if (users == 0) made_.erase(made);
    // What only autograd has may go to the store.
    if (users == 0 || (users == 1 && activations_.holds(each.storage))) return true;
    bytes += each.tier == profile.tier ? each.bytes : 0;
    return false;
  });
  profile.points.push_back({name, bytes});
  return bytes;
}

void Profiler::add_use(const MicroBatchProfile::Use& use) {
  if (profile.points.empty()) profile.points.emplace_back();
  profile.points.back().uses.push_back(use);
}

void Profiler::close(std::span<const std::pair<size_t, size_t>> ranges) {
  std::vector<int> opened(points() + 1);
  for (const auto& [begin, end] : ranges) ++opened[begin], --opened[end];
  int open = 0;
  for (size_t i = 0; i < points(); ++i) profile.points[i].closed = (open += opened[i]) > 0;
}

}  // namespace spillway::libtorch
