#include "libtorch/storage/late_masters.h"

#include <ATen/EmptyTensor.h>

#include <map>

#include "libtorch/storage/assignment.h"
#include "libtorch/storage/gradients.h"

namespace spillway::libtorch {
namespace {

struct Waiting {
  WeakTensor tensor;
  int64_t version;
  SavedMasters masters;
};

struct WaitingList {
  Mutex mutex{LockLevel::kLateMasters};
  absl::flat_hash_map<const c10::TensorImpl*, Waiting> by_tensor ABSL_GUARDED_BY(mutex);
};

// Never destroyed, since optimizers in static variables may outlive anything.
WaitingList& waiting() {
  static auto* const instance = new WaitingList;
  return *instance;
}

using Pairs = std::vector<std::pair<at::Tensor, SavedMasters>>;

// They are all of one part of one checkpoint.
void restore(const Pairs& pairs) {
  std::vector<std::string> names;
  std::map<std::string, std::pair<at::Tensor, c10::IntArrayRef>> targets;
  for (const auto& [tensor, saved] : pairs) {
    if (targets.try_emplace(saved.name, tensor, saved.strides).second) names.push_back(saved.name);
  }
  at::Tensor whole;  // for one that is stored in another order
  const auto take = [&](const std::string& name, uint64_t offset, std::span<const float> piece) {
    const auto& [tensor, strides] = targets.at(name);
    const ManagedStorage& storage = *ManagedStorage::of(tensor);
    if (offset + piece.size() > static_cast<uint64_t>(tensor.numel())) return absl::OkStatus();
    if (same_layout(tensor.sizes(), strides, tensor))
      return storage.engine().write_masters(storage.id(), piece, tensor.storage_offset() + offset);
    if (offset == 0) whole = at::detail::empty_strided_cpu(tensor.sizes(), strides, c10::kFloat);
    std::ranges::copy(piece, whole.mutable_data_ptr<float>() + offset);
    if (offset + piece.size() == static_cast<uint64_t>(tensor.numel()))
      write_masters(tensor, whole);
    return absl::OkStatus();
  };
  const SavedMasters& first = pairs.front().second;
  check(first.reader->read_masters(first.part, names, take, first.rank));
  const uint64_t moment = ManagedStorage::next_moment();
  for (const auto& [tensor, saved] : pairs) ManagedStorage::of(tensor)->note_masters(moment);
}

// In the order given, which is the same on every rank.
void restore_by_parts(Pairs pairs) {
  std::erase_if(pairs, [](const auto& pair) {
    const auto& [tensor, saved] = pair;
    return ManagedStorage::of(tensor)->dtype() != dtype_of(tensor.scalar_type()) ||
           tensor.element_size() != sizeof(uint16_t) || !tensor.is_non_overlapping_and_dense() ||
           std::ssize(saved.strides) != tensor.dim() ||
           Layout(tensor.sizes(), saved.strides).span() != tensor.numel();
  });
  while (!pairs.empty()) {
    const SavedMasters first = pairs.front().second;
    const auto others = std::ranges::stable_partition(pairs, [&](const auto& pair) {
      return pair.second.reader == first.reader && pair.second.part == first.part;
    });
    restore({pairs.begin(), others.begin()});
    pairs.erase(pairs.begin(), others.begin());
  }
}

}  // namespace

void give_masters(const Pairs& all) {
  Pairs now;
  for (const auto& [tensor, saved] : all) {
    if (ManagedStorage::of(tensor) != nullptr) {
      now.emplace_back(tensor, saved);
    } else if (!tensor.is_inference()) {
      WaitingList& list = waiting();
      const UnwindableLock lock(list.mutex);
      list.by_tensor.insert_or_assign(
          tensor.unsafeGetTensorImpl(),
          Waiting{WeakTensor(tensor.getIntrusivePtr()), tensor._version(), saved});
    }
  }
  restore_by_parts(std::move(now));
}

bool has_late_masters(const at::Tensor& tensor) {
  WaitingList& list = waiting();
  const UnwindableLock lock(list.mutex);
  return list.by_tensor.contains(tensor.unsafeGetTensorImpl());
}

void restore_late_masters(at::TensorList tensors) {
  Pairs pairs;
  for (const at::Tensor& tensor : tensors) {
    WaitingList& list = waiting();
    const UnwindableLock lock(list.mutex);
    if (auto node = list.by_tensor.extract(tensor.unsafeGetTensorImpl()))
      pairs.emplace_back(tensor, std::move(node.mapped().masters));
  }
  restore_by_parts(std::move(pairs));
}

void forget_outdated_masters() {
  std::vector<at::Tensor> alive;  // Python may end a tensor, and that must not be under the mutex
  WaitingList& list = waiting();
  const UnwindableLock lock(list.mutex);
  absl::erase_if(list.by_tensor, [&](const auto& entry) {
    const auto tensor = entry.second.tensor.lock();
    return !tensor || alive.emplace_back(tensor)._version() != entry.second.version;
  });
}

}  // namespace spillway::libtorch
