#include "libtorch/storage/modules.h"

#include "libtorch/storage/adoption.h"
#include "libtorch/storage/building.h"

namespace spillway::libtorch {

void adopt_module(const std::shared_ptr<Runtime>& runtime, const torch::nn::Module& module) {
  const Runtime::Turn turn = runtime->take_turn();
  Adoption adoption(runtime);
  absl::flat_hash_set<const ManagedStorage*> named;
  for (const bool parameters : {true, false}) {
    for (const auto& item : parameters ? module.named_parameters() : module.named_buffers()) {
      if (!item.value().defined()) continue;
      ManagedStorage* const storage =
          adoption.add(item.value(), item.key(), is_shared_with_module(item.value(), parameters));
      if (storage != nullptr && named.insert(storage).second) storage->rename(item.key());
    }
  }
  for (ManagedStorage* storage : adoption.commit()) storage->warn_still_mirrored();
}

}  // namespace spillway::libtorch
